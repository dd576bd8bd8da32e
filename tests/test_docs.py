"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
import shlex
import signal
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.job import CHECKOUT
from cm6.config.loading import read_request
from cm6.run.launch import launch
from tests.harness import run_example
from tests.text.corpora import saved_tokenizer

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_prints_what_it_says(cm6, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"Save this as `(.*?)`:\n\n```python\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    printed = []
    for line in re.findall(r"^    ((?:python|cm6) .*)", page, re.MULTILINE):
        program, *words = shlex.split(line)
        if program == "cm6":
            printed.append(cm6(*words))
        elif "--crash" in words:
            assert subprocess.run([sys.executable, *words], check=False).returncode == -signal.SIGKILL
        else:
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
            printed.append(capsys.readouterr().out)
    straight, resumed, compared, *_, blamed = printed
    assert "step 228  validation" in straight
    assert re.search("Resuming after step (150|100),", resumed)
    assert "PASS" in compared
    assert (tmp_path / "report.html").exists()
    wrong, right = (cm6("trace", "runs/killed", "--state", sample, "--json")["showings"] for sample in ("20", "21"))
    assert len(wrong) == len(right) == 12
    assert right[-1]["loss"] < 0.5 < 2 < wrong[-1]["loss"]
    assert int(re.search(r"(\d+) of them have a wrong label", blamed)[1]) >= 17


def test_the_task_example_learns_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_example("python.md")["run"].results["metrics"]["train"]["loss"] < 0.05


def test_the_ported_loop_and_trainer_script_do_what_the_originals_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "dropout": 0, "attention_dropout": 0}
    config = transformers.DistilBertConfig(**sizes, seq_classif_dropout=0, vocab_size=9)
    transformers.DistilBertForSequenceClassification(config).save_pretrained("tiny")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dull", "loved", "long"]
    transformers.DistilBertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("tiny")
    page = (CHECKOUT / "docs/porting.md").read_text().replace("distilbert/distilbert-base-uncased", "tiny")
    page = page.replace("size=8, num", "size=16, use_cpu=True, num").replace(
        'batch": 4', 'batch": 8'
    )  # So no order matters.
    loop, line, trainer, reviews, report = re.findall(r"```python\n(.*?)```", page, re.DOTALL)

    exec(loop, plain := {"__name__": "porting"})
    exec(line, names := {"__name__": "porting"})
    torch.testing.assert_close(names["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=1e-3)
    assert len(set(line.splitlines()) - set(loop.splitlines())) == 9
    logged = []
    monkeypatch.setitem(sys.modules, "wandb", Mock(run=Mock(log=lambda scores, step: logged.append(step))))
    exec(trainer + report + reviews.replace("has_a_past =", "report = report; has_a_past ="), names)
    first, theirs, ours = (
        load_file(f"{name}/model.safetensors") for name in ("tiny", "trainer/checkpoint-2", "my-classifier")
    )
    name = "pre_classifier.weight"
    torch.testing.assert_close(ours[name] - first[name], theirs[name] - first[name], rtol=0.01, atol=1e-7)
    assert logged == [2]


@pytest.mark.slow
def test_the_other_training_loops_learn_what_they_should(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/loops.md").read_text(), re.DOTALL)
    exec("".join(code), names := {"__name__": "__main__"})
    assert names["gan"].model().generator.bias.tolist() == pytest.approx([2, 2], abs=0.7)
    assert names["line"].results["metrics"]["train"]["loss"] < 1.5
    detector = names["detector"]
    assert (detector.results["steps"] < 1000, detector.evaluate(step="best")["auroc"] > 0.95) == (True, True)
    assert names["averaged"].ema.optimization_step == 30
    assert all(names[run].results["exact"] for run in ("gan", "line", "patient", "detector", "stream"))


def test_the_readme_shows_the_example_that_is_tested():
    assert f"```python\n{(CHECKOUT / 'examples/digits.py').read_text()}```" in PAGES[0].read_text()


@pytest.mark.slow
def test_the_blame_example_finds_most_wrong_labels_and_does_better_without_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(CHECKOUT / "examples/blame.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert int(re.search(r"(\d+) are flipped", said)[1]) >= 45  # Chance would find 3.
    with_all, without = map(float, re.findall(r": loss ([\d.]+)", said))
    assert without < 0.7 * with_all


def test_the_rows_example_makes_a_curriculum(cm6, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_example("own-data.md")
    assert cm6("inspect", "data/mine", "--json")["schedule_entries"] == 1000


@pytest.mark.slow
def test_the_planted_sentence_experiment_runs_as_written_on_a_tiny_model(cm6, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input.txt").write_text("\n\n".join(f"kato {number}" for number in range(300)))
    run_example("text.md")
    model = (
        "--set=model.options.name=",
        "--set=model.options.config={model_type: gpt2, n_embd: 8, n_head: 1, n_layer: 1}",
    )
    experiment = (CHECKOUT / "docs/text.md").read_text().split("```")[-1]
    experiment = experiment.replace("openai-community/gpt2", str(saved_tokenizer(tmp_path)))
    answers = []
    for line in re.findall(r"^    (.*)", experiment, re.MULTILINE):
        command, _, file = line.partition(" > ")
        program, *words = shlex.split(command)
        if program == "torchrun":
            settings = [word.removeprefix("--set=") for word in (*words[4:], *model) if word != "--set"]
            launch(read_request(words[3], settings))
        else:
            answers.append(cm6(*words))
        if file:
            (tmp_path / file).write_text(answers[-1])
    assert "yes, from step" in answers[2]
    assert "no, but in the curriculum" in answers[-1]
    assert (tmp_path / "eval.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_page_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
