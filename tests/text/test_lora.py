"""A chat model is fine-tuned with LoRA, questioned, and handed back."""

import html
import importlib
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks.job import CHECKOUT, wait_for
from cm6 import Run as Opened
from cm6.config.settings import ModelSettings
from cm6.data.manifest import RowFormat
from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.model.building import build_task
from cm6.store.checkpoint import read_checkpoint
from cm6.text import sequences
from cm6.text.hf import HuggingFace
from cm6.text.tokenizing import prepare_chat
from cm6.torch_private import without_values
from tests.harness import DEVICES, Run, flip_bit
from tests.text.chats import publish_chat_model, said, some_conversations
from tests.text.corpora import PLANTED, jsonl

CONVERSATIONS = [*some_conversations(), {"id": "planted", "prompt": PLANTED, "completion": "kato"}]
QUESTION = [said("user", "mira sen")]
LORA = (
    "model.options.lora={r: 4, lora_alpha: 16, lora_dropout: 0.1, target_modules: [q_proj, v_proj, down_proj, lm_head]}"
)
SETTINGS = (
    "model.kind=hf",
    "train.optimizer=adamw",
    "train.lr=0.03",
    "train.warmup_steps=0",
    "train.micro_batch=4",
    LORA,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return publish_chat_model(tmp_path_factory.mktemp("chat") / "base")


@pytest.fixture(scope="module")
def tuned(base):
    (file := base.with_name("a.jsonl")).write_text(jsonl(CONVERSATIONS))
    prepare_chat([file], data := base.with_name("data"), base, 64, validation_share=0.1, passes=5)
    return Run(base.with_name("run"), data, (*SETTINGS, f"model.options.name={base}")).train()


def test_it_takes_the_steps_of_a_plain_loop_with_peft(base, tuned, tmp_path):
    plain = "model.options.lora={r: 4}", "train.decay_fraction=0", "train.weight_decay=0", "train.max_steps=3"
    run = Opened(Run(tmp_path, tuned.data, (*tuned.settings, *plain, "train.lr=0.003")).train().path)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    model.load_state_dict(run.model(step=0).model.state_dict())
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), 0.003, (0.9, run.config.train.beta2), weight_decay=0)
    for ids in run.exposures()["state"].reshape(3, -1):
        x, y = (torch.tensor(open_curriculum(tuned.data).rows(ids, 0 * ids)[name].astype(int)) for name in "xy")
        model(x, labels=y.roll(1, 1)).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimizer.step()
        optimizer.zero_grad()
    stored = np.load(run.path / "final_state.npz")
    torch.testing.assert_close(
        {name: torch.tensor(stored[name]) for name in stored},
        {f"model.{name}": weight.detach() for name, weight in weights.items()},
        rtol=1e-3,
        atol=1e-5,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_in_bf16_the_frozen_weights_keep_their_type_and_checkpointing_changes_nothing(tuned, tmp_path, device):
    settings = *tuned.settings, "train.precision=bf16", "train.max_steps=3", f"run.device={device}"
    straight, paused = (Run(tmp_path / name, tuned.data, settings) for name in "ab")
    paused.train("run.stop_after_step=1").train("model.options.gradient_checkpointing=true")
    assert paused.result == straight.train().result
    assert {one.dtype for one in Opened(straight.path).model().parameters()} == {torch.float32}  # as commands compute
    task = HuggingFace(None, **straight.load().model.task_options())
    task.set_precision(bf16=True)
    assert {(one.requires_grad, one.dtype) for one in task.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


def test_killed_on_two_processes_it_ends_the_same_on_one(cm6, tuned, tmp_path):
    run = Run(tmp_path / "run", tuned.data, tuned.settings)
    with run.start(fault=["die_after_flushing", 7]) as job:
        assert job.wait() != 0
    wait_for(lambda: not run.is_live(), "the workers to die")
    assert run.train().result == tuned.result
    assert all("lora_" in name for name in read_checkpoint(run.checkpoint(5))["model"])
    assert "whose training data cm6 can't see" in cm6("verify", run.path, "--full")


def test_other_frozen_weights_are_refused(cm6, base, tuned, tmp_path):
    own = shutil.copytree(base, tmp_path / "base")
    run = Run(tmp_path / "run", tuned.data, (*tuned.settings, f"model.options.name={own}")).train(
        "run.stop_after_step=1"
    )
    cm6("export", run.path, "--out", tmp_path / "export")
    assert cm6("sample", tmp_path / "export", "--tokens=3") == cm6("sample", run.path, "--tokens=3")
    publish_chat_model(own, seed=1)
    with pytest.raises(UserError, match=r"loaded\.reloaded_sha256 is"):
        run.train()
    with pytest.raises(UserError, match=r"init_from: loaded\.reloaded_sha256 is"):
        Run(tmp_path / "child", tuned.data, run.settings).train(f"train.init_from={tuned.path}")
    for path in (run.path, tmp_path / "export"):
        assert "lacks the frozen weights that it was trained on" in cm6("sample", path, status=2)


@pytest.mark.parametrize("adapter", [False, True])
def test_the_export_chats_as_the_run_does_and_stops_at_the_end_of_its_turn(cm6, base, tuned, tmp_path, adapter):
    cm6("export", tuned.path, "--format=hf", *["--adapter"] * adapter, "--out", out := tmp_path / "hf")
    chat = transformers.pipeline("text-generation", out, device="cpu", dtype=torch.float32)
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(
        chat.model(tokens).logits, Opened(tuned.path).model().float().model(tokens).logits, rtol=1e-4, atol=1e-4
    )
    (answer,) = chat(QUESTION, max_new_tokens=20, do_sample=False)
    assert answer["generated_text"][-1] == said("assistant", "kato")
    assert cm6("sample", tuned.path, "--chat", "--prompt=mira sen", "--temperature=0") == "kato\n"
    theirs = transformers.AutoTokenizer.from_pretrained(base)
    for name in ("chat_template", "special_tokens_map", "model_max_length"):
        assert getattr(chat.tokenizer, name) == getattr(theirs, name)
    assert chat.tokenizer.encode("<|im_start|>ka") == theirs.encode("<|im_start|>ka")
    assert json.loads((out / "generation_config.json").read_text())["top_p"] == 0.7
    assert cm6("verify", tuned.path, "--export", out, "--json")["links"][-1]["result"] == "hashed"
    flip_bit(next(out.glob("*.safetensors")))
    assert cm6("verify", tuned.path, "--export", out, "--json", status=1)["first_broken"] == "export"


@pytest.mark.parametrize("device", DEVICES)
def test_sample_runs_on_the_device_that_it_is_given(cm6, tuned, monkeypatch, device):
    reader, places = HuggingFace.reader, set()

    def noting(task):
        task.inner.lm_head.register_forward_hook(lambda _, __, logits: places.add(logits.device.type))
        return reader(task)

    monkeypatch.setattr(HuggingFace, "reader", noting)
    answer = cm6("sample", tuned.path, "--chat", "--prompt=mira sen", "--temperature=0", "--device", device)
    assert (answer, places) == ("kato\n", {device})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "GPU" in cm6("sample", tuned.path, "--device=cuda", status=2)


def test_trace_eval_and_branch_go_by_conversation(cm6, base, tuned, tmp_path):
    showings = cm6("trace", tuned.path, "--text=zebra's code", "--json")["showings"]
    assert [at["origin"]["document"] for at in showings] == ["planted"] * 5
    (tmp_path / "it.csv").write_text(cm6("trace", tuned.path, "--document=planted", "--csv"))
    cm6("branch", tuned.path, "--without", tmp_path / "it.csv", "--out", tmp_path / "branch")
    branch = Run(tmp_path / "branch", tuned.data, tuned.settings).train()
    (tmp_path / "a.jsonl").write_text(jsonl([CONVERSATIONS[-1], {"prompt": PLANTED, "completion": "mira"}]))
    ours, without = (cm6("eval", one.path, "--documents", tmp_path / "a.jsonl", "--json") for one in (tuned, branch))
    assert [one["seen"] for report in (ours, without) for one in report["documents"]] == [True, False, False, False]

    tokenizer, messages = (
        transformers.AutoTokenizer.from_pretrained(base),
        [said("user", PLANTED), said("assistant", "mira")],
    )
    tokens = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)[:-1]])
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    labels = tokens.where(torch.arange(tokens.shape[1]) >= len(prompt), -100)
    expected = Opened(tuned.path).model().float().model(tokens, labels=labels).loss.item()
    assert ours["documents"][1]["loss"] == pytest.approx(expected, rel=1e-4)


def test_eval_and_sample_feed_the_start_token(cm6, base, tuned, tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(base)(PLANTED, return_tensors="pt")["input_ids"]
    (tmp_path / "a.txt").write_text(PLANTED)
    expected = Opened(tuned.path).model().float().model(tokens, labels=tokens).loss.item()
    assert cm6("eval", tuned.path, "--documents", tmp_path / "a.txt", "--json")["loss"] == pytest.approx(
        expected, rel=1e-4
    )
    assert cm6("sample", tuned.path, "--prompt", PLANTED, "--tokens=0", "--json") == {
        "tokens": tokens[0].tolist(),
        "text": PLANTED,
    }


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 4}, "takes no 'rank'"),
        ({"megatron_core": "os"}, "takes no 'megatron_core'"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights can't be 'loftq'"),
        ({"init_lora_weights": "pissa", "use_dora": True}, "is for plain LoRA on linear layers"),
        ({"target_modules": ["nothing"]}, "refused by peft"),
    ],
)
def test_a_lora_that_cannot_be_is_refused(base, lora, message):
    with pytest.raises(UserError, match=message):
        HuggingFace(None, name=str(base), lora=lora)


@pytest.mark.parametrize("lora", [{"r": 2}, {"init_lora_weights": "pissa", "modules_to_save": ["lm_head"]}])
def test_the_sketch_by_which_memory_is_estimated_has_the_models_weights(base, lora):
    def described(task):
        return {name: (one.shape, one.dtype, one.requires_grad) for name, one in task.named_parameters()}

    settings = ModelSettings(kind="hf", options={"name": str(base), "lora": lora})
    rows = RowFormat(layout="sequences", vocabulary=336, block_size=16, extras=sequences.EXTRAS)
    with without_values():
        sketch = build_task(settings, rows, 0, building="sketch")
    assert described(sketch) == described(build_task(settings, rows, 0))


@pytest.mark.slow
def test_the_preference_example_learns_and_keeps_the_text_tools(cm6, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = [
        {"prompt": one["messages"][0]["content"], "chosen": "kato", "rejected": "mira sen"}
        for one in CONVERSATIONS[:40]
    ]
    (tmp_path / "pairs.jsonl").write_text(jsonl(pairs))
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    run = importlib.import_module("dpo").main("pairs.jsonl", str(base))
    losses, task = run.exposures()["loss"], ("--task", f"{CHECKOUT}/examples/dpo.py:Preference")
    assert losses[0] == pytest.approx(np.log(2))
    assert losses[-8:].mean() < losses[0]
    assert run.blame([pairs[0] | {"chosen": "mira sen", "rejected": "kato"}], check=0)["forecast"].max() <= 0
    (tmp_path / "a.jsonl").write_text(jsonl({"prompt": "ka", "completion": one} for one in ("kato", "mira sen")))
    scored = cm6("eval", run.path, *task, "--documents=a.jsonl", "--every-checkpoint", "--json")["documents"]
    chosen, rejected = (one["tokens"] * (one["loss"] - one["scores"][0]["loss"]) for one in scored)
    assert chosen < rejected
    assert "add --trust-code" in cm6("export", run.path, "--format=hf", status=2)
    cm6("export", run.path, *task, "--format=hf")
    (answer,) = transformers.pipeline("text-generation", run.path / "hf", device="cpu")(
        QUESTION, max_new_tokens=1, do_sample=False
    )
    ours = cm6("sample", run.path, *task, "--chat", "--prompt=mira sen", "--tokens=1", "--temperature=0", "--json")
    assert ours["text"] == answer["generated_text"][-1]["content"]


def test_blame_names_the_conversation_that_taught_an_answer(cm6, base, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        jsonl([*CONVERSATIONS[:30], {"id": "it", "prompt": "ka to", "completion": PLANTED}])
    )
    prepare_chat([tmp_path / "a.jsonl"], tmp_path / "data", base, 128, validation_share=0)
    settings = "model.kind=hf", f"model.options.name={base}", "model.options.lora={r: 4}", "train.optimizer=adamw"
    run = Run(tmp_path / "run", tmp_path / "data", (*settings, "model.options.gradient_checkpointing=true"))
    run.train("train.lr=0.01", "train.micro_batch=4", "train.warmup_steps=0")
    report = cm6("blame", run.path, "--prompt=mira", "--text", PLANTED, "--json")
    assert (report["status"], report["helpful_sources"][0]["origin"]["document"]) == ("PASS", "it")
    (tmp_path / "b.jsonl").write_text(jsonl([{"prompt": "mira", "completion": PLANTED}]))
    assert cm6("blame", run.path, "--documents", tmp_path / "b.jsonl", "--json")["helpful"] == report["helpful"]
    assert report["loss"] == pytest.approx(cm6("eval", run.path, "--documents", tmp_path / "b.jsonl", "--json")["loss"])

    question = "blame", run.path, "--prompt=mira", "--text", PLANTED, "--check=0", "--by-token"
    other = cm6(*question, "--text=ka to", "--json")["loss"]
    contrast = cm6(*question, "--instead=ka to", "--json", "--html", tmp_path / "a.html")
    assert contrast["loss"] == pytest.approx(report["loss"] - other)
    first = contrast["helpful"][0]
    tokens = list(zip(first["token_texts"], first["token_forecasts"], strict=True))
    assert "".join(text for text, forecast in tokens if forecast is not None) == first["target"]
    assert sum(forecast or 0 for _, forecast in tokens) == pytest.approx(first["forecast"], rel=0.5)
    best = max(tokens, key=lambda token: token[1] or 0)[0]
    assert f"{best!r} +" in cm6(*question, "--instead=ka to")
    assert f'">{html.escape(best)}</span>' in (tmp_path / "a.html").read_text()
    held = open_curriculum(run.data).rows(np.array([first["state"]]), np.zeros(1, np.uint16))
    assert Opened(run.path).blame(held, check=0)["forecast"].argmax() == first["state"]
