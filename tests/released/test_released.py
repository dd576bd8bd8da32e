"""What a release stored opens, resumes and answers as it did."""

import fcntl
import functools
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import cm6 as package
from benchmarks.job import CHECKOUT
from cm6.config.loading import load_config
from cm6.data.manifest import read_manifest
from cm6.errors import RunFailure, UserError
from cm6.files import write_json
from cm6.hardware.device import set_up_hardware
from cm6.run.launch import launch
from cm6.store.checkpoint import read_checkpoint
from cm6.store.folder import RunFolder
from cm6.store.nested import content_hash
from cm6.train.command import request_of
from cm6.upgrades import without_measures
from cm6.verify.chain import render_verification, verify
from tests.harness import contents
from tests.mix.parts import by_passes, mixed, schedule
from tests.released import scripts, tasks
from tests.released.freeze import FIRST, PAUSE, RELEASES, SECOND, THIRD, check_out, write_with

CORRECTED = {"weighted": "weights", "contrastive": "filler rows", "spare": "unused parameters"}
FAULTY = {*CORRECTED, "late", "sliding"}
OF_CHESS = {"ordinary_positions_per_source", "theory_states", "theory_layout", "source", "phase", "kind", "fen", "ties"}
OF_PASSES = "passes", "pass_entries", "most_showings"
REORDERED = "rows", "arrays"  # The upgrade notes name them.


def each(what, pick=lambda name: True):
    cases = [(release, name) for release in RELEASES.values() for name in what(release) if pick(name)]
    return pytest.mark.parametrize(("release", "name"), cases, ids=lambda value: getattr(value, "commit", value))


each_sound_run = each(lambda release: release.runs, lambda name: name not in FAULTY)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @functools.cache
    def unpacked(commit):
        folder = tmp_path_factory.mktemp("stored")
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        for config in folder.glob("*/*/config.yaml"):  # They name the model and the task where they were.
            config.write_text(config.read_text().replace(str(load_config(config).run.data.parents[1]), str(folder)))
        return folder

    return lambda release: unpacked(release.commit)


def kept_folder(commit, environment):
    """Where a release's files stay between sessions. Its name changes with anything that could change them."""
    libraries = sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    writers = [Path(__file__).with_name(name).read_text() for name in ("freeze.py", "scripts.py")]
    key = content_hash([str(CHECKOUT), sys.version, environment, libraries, writers])  # Their configs name the place.
    return CHECKOUT / ".pytest_cache" / "released" / f"{commit}-{key[:16]}"


@pytest.fixture(scope="module")
def written_here(stored, tmp_path_factory):
    """A release's files from this kind of CPU and this torch, on which alone the bytes can be the same."""

    def write(commit, folder):
        try:
            source = check_out(commit, tmp_path_factory.mktemp("release"))
        except (subprocess.CalledProcessError, FileNotFoundError):
            pytest.skip(f"needs the CPU and torch of the stored files, or the commit {commit} to write them again")
        shutil.rmtree(folder, ignore_errors=True)  # what a stopped session left
        write_with(commit, source, folder, data_from=stored(RELEASES[commit]))

    @functools.cache
    def written(commit):
        here, files = set_up_hardware("cpu", "fp32", 1).environment() | {"cm6": ""}, stored(RELEASES[commit])
        there = read_checkpoint(next(files.glob("paused/*/checkpoints/*.pt")))["environment"]
        if here == there | {"cm6": ""}:
            return files
        (folder := kept_folder(commit, here)).parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("ab") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not (made := folder.with_suffix(".made")).exists():
                write(commit, folder)
                made.touch()
        return folder

    return lambda release: written(release.commit)


@pytest.fixture
def enter(tmp_path, monkeypatch):
    return lambda files: monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))


def train(release, name, folder, *more, resume=None):
    launch(request_of([*release.training_arguments(name, folder), *more]), resume)
    return RunFolder(Path(folder))


def outcome(run):
    return run.final_state.read_bytes(), run.results.read_bytes(), run.losses.read_bytes()


def without_value_loss(results):
    """The releases counted a row with no target as 0."""
    return without_measures(results, {"value_loss"})


def assert_resumed_alike(release, run, straight):
    assert outcome(run)[0] == outcome(straight)[0]
    expected = straight.read_results() | ({"not_measured": ["arithmetic", "content"]} if release is FIRST else {})
    if run.without.exists():  # The release counted its step with no rows as a loss of 0.
        steps = expected["steps"]
        means = expected["metrics"]["train"].items()
        expected["metrics"]["train"] = {name: pytest.approx(mean * steps / (steps - 1)) for name, mean in means}
    assert without_value_loss(run.read_results()) == without_value_loss(expected)


def assert_says_as_much(now, then, where=""):
    """An answer may gain keys. Other CPUs round differently."""
    if isinstance(then, dict):
        for key in then:
            assert_says_as_much(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_says_as_much(*pair, f"{where}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-3, abs=1e-6) if isinstance(then, float) else then), where


def as_answered_today(answer, of_chess):
    """The releases gave other rows the fields of chess, and listed a state among the hardest at each showing."""
    if "checks" in answer:  # They have been regrouped.
        return {"status": answer["status"]}
    answer.pop("hardest", None)
    answer.pop("verdict", None)  # of `effect`, which needs more placebos for one
    if answer.get("theory_windows") == []:
        del answer["theory_windows"]
    if of_chess:
        return answer
    answer = {key: value for key, value in answer.items() if key not in OF_CHESS}
    if "showings" in answer:
        answer["showings"] = [{name: at[name] for name in at if name not in OF_CHESS} for at in answer["showings"]]
    if "0/0/0" in answer.get("breakdown", ()) and answer["type"] == "curriculum":
        answer["breakdown"] = {"all": answer["breakdown"]["0/0/0"]}
    return answer | ({"loss_by_showing": {}} if "book" in answer.get("loss_by_showing", ()) else {})


@each(lambda release: release.all_questions())
def test_a_command_answers_as_it_did(stored, cm6, monkeypatch, release, name):
    monkeypatch.chdir(stored(release))
    of_chess = not re.search(r"data/(text|tokens|twice|arrays|once)", name)
    now, then = cm6(*name.split(), "--json"), json.loads(Path("answers.json").read_text())[name]
    if name.startswith("trace finished/tiny --games") and then["games_trained"] == 10:
        then["games_trained"] = 11  # It knew a game only by a move past the opening that had been fed.
    assert_says_as_much(now, then if release is THIRD else as_answered_today(then, of_chess))


@each(lambda release: release.curricula, lambda name: name != "twice")
def test_the_same_input_gives_the_same_curriculum(stored, enter, cm6, release, name):
    enter(stored(release))
    cm6(*release.curricula[name].split(), "--out=data/again")
    now, then = (read_manifest(Path("data", folder)).model_dump(exclude={"format"}) for folder in ("again", name))
    then["preparation"].pop("validation_contexts_in_training", None)  # The manifest marks each now.
    then = {key: value for key, value in then.items() if name != "once" or key not in OF_PASSES}
    if "tokenizer" in then["rows"]:  # It is now stored as transformers builds it, with its config.
        del then["rows"]["tokenizer"]["sha256"]
        for one in (now, then):
            one["dependencies"] = [file for file in one["dependencies"] if not file["path"].startswith("tokenizer")]
    if name in REORDERED:
        assert sorted(schedule(Path("data/again"))["record"]) == sorted(schedule(Path("data", name))["record"])
        del then["schedule_sha256"]
    assert_says_as_much(now, then)


def test_further_passes_over_a_stored_curriculum_keep_the_order_that_they_had(stored, enter, tmp_path):
    enter(stored(SECOND))
    longer = schedule(
        mixed(tmp_path / "longer", by_passes({"data/twice/part": 3}), seed=read_manifest(Path("data/twice")).seed)
    )
    assert longer.tobytes().startswith(schedule(Path("data/twice")).tobytes())


def test_a_script_that_prepares_a_stored_curriculum_again_finds_it_in_place(stored, enter):
    enter(stored(SECOND))
    before = contents(Path("data/arrays"))
    package.prepare_arrays("in/arrays.npz", "data/arrays", validation="in/held-out.npz", passes=2)
    assert contents(Path("data/arrays")) == before


@each_sound_run
def test_the_command_that_started_a_run_carries_it_on_to_the_same_bytes(
    written_here, enter, cm6, capsys, release, name
):
    enter(written_here(release))
    run, straight = train(release, name, f"paused/{name}"), RunFolder(Path("finished", name))
    assert f"Resuming after step {PAUSE}" in capsys.readouterr().out
    assert_resumed_alike(release, run, straight)
    assert outcome(run)[2] == outcome(straight)[2]
    assert name in release.branches or cm6("compare", run.path, straight.path, "--json")["status"] == "PASS"
    more = "--data", f"data/{release.runs[name][1]}", "--trust-code"
    for folder, unhashed in ((run.path, PAUSE), (straight.path, 8)):
        report = cm6("verify", folder, "--full", *more)
        assert (f"hashed no content, up to step {unhashed}" in report) == (release is FIRST)
    assert cm6("replay", straight.path, *more, "--json")["status"] == "PASS"


@each(lambda release: release.runs, lambda name: name not in {*FAULTY, "branch"})
def test_a_stored_runs_config_gives_the_bytes_that_it_gave(written_here, enter, release, name):
    enter(written_here(release))
    launch(request_of([f"--config=finished/{name}/config.yaml", "--run-dir=again"]))
    now, then = RunFolder(Path("again")), RunFolder(Path("finished", name))
    assert outcome(now)[::2] == outcome(then)[::2]
    results = then.read_results()
    if results["identity"]["model"]["kind"] == "causal":
        del results["identity"]["model"]["geometry_bias"]
    if release is FIRST and release.runs[name][0] == "text":
        results["breakdown"] = {"all": results["breakdown"]["0/0/0"]}
    assert without_value_loss(now.read_results()) == without_value_loss(results)


@pytest.mark.parametrize("name", THIRD.fits)
def test_the_script_that_started_a_run_on_a_dataset_carries_it_on_to_the_same_bytes(written_here, enter, name):
    enter(written_here(THIRD))
    before = contents(Path("fits/finished", name))
    resumed, ended = (scripts.fit(name, f"fits/{folder}/{name}") for folder in ("paused", "finished"))
    assert outcome(RunFolder(resumed.path)) == outcome(RunFolder(ended.path))
    assert contents(ended.path) == before
    assert [run.verify(full=True)["status"] for run in (resumed, ended)] == ["PASS", "PASS"]
    partly = ["changes to the dataset, beyond the 82% that was compared"]  # That release kept only a sample.
    assert resumed.status.get("not_measured") == (partly if name == "items" else None)


@pytest.mark.parametrize(("release", "name"), [(FIRST, "text"), (SECOND, "causal"), (THIRD, "value")])
def test_a_stored_runs_results_are_recomputed_without_its_last_checkpoint(written_here, enter, release, name):
    enter(written_here(release))
    run = RunFolder(Path("finished", name))
    max(run.path.glob("checkpoints/*.pt")).unlink()
    assert verify(run.path, full=True)["first_broken"] is None
    results = run.read_results()
    results["metrics"]["train"]["loss"] += 1
    write_json(run.results, results)
    assert verify(run.path, full=True)["first_broken"] == "results"


def test_a_stored_run_that_has_ended_does_not_pass_for_that_of_an_edited_task(written_here, enter, monkeypatch):
    enter(written_here(THIRD))
    monkeypatch.setattr(torch.nn, "Dropout", lambda _: torch.nn.Tanh())
    with pytest.raises(UserError, match="its task gave other losses"):
        scripts.fit("items", "fits/finished/items")


def test_a_stored_run_goes_on_fetching_its_items_one_by_one_in_a_new_folder(written_here, enter):
    enter(written_here(THIRD))
    task, data, keywords = scripts.FITS["batched"]
    checkpoint = RunFolder(Path("fits/paused/batched")).checkpoint(PAUSE)
    run = package.fit(task, data, "again", scripts.SETTINGS, resume=checkpoint, **keywords)
    assert run.results == package.Run("fits/finished/batched").results


@pytest.mark.parametrize("name", CORRECTED)
def test_a_run_that_met_a_corrected_fault_names_it_and_goes_on_only_as_inexact(written_here, enter, cm6, name):
    enter(written_here(SECOND))
    before, named = contents(Path("paused", name)), f"has since been corrected ({CORRECTED[name]}: "
    with pytest.raises(UserError, match=re.escape(named)):
        train(SECOND, name, f"paused/{name}")
    assert contents(Path("paused", name)) == before
    for folder in (f"paused/{name}", f"finished/{name}"):
        assert named in render_verification(verify(Path(folder), trust_code=True))
    assert named in cm6("verify", f"finished/{name}", "--trust-code", "--full", status=2)

    train(SECOND, name, f"paused/{name}", "--set=run.allow_inexact=true", f"--set=run.stop_after_step={PAUSE + 2}")
    results = train(SECOND, name, f"paused/{name}").read_results()
    assert (results["exact"], CORRECTED[name] in results["inexact"]) == (False, True)
    assert named in render_verification(verify(Path("paused", name), trust_code=True))
    assert "corrected" in cm6("inspect", f"paused/{name}")
    package.Run(f"finished/{name}").model(getattr(tasks, name.title()))


def test_a_run_with_a_sliding_window_names_its_correction_and_ends_close_to_where_it_did(written_here, enter):
    enter(written_here(THIRD))
    with pytest.raises(UserError, match=r"corrected \(sliding window: "):
        train(THIRD, "sliding", "paused/sliding")
    assert verify(Path("finished/sliding"))["first_broken"] is None
    now = train(THIRD, "sliding", "paused/sliding", "--set=run.allow_inexact=true").read_results()
    assert "sliding window" in now["inexact"]
    assert_says_as_much(now["metrics"], RunFolder(Path("finished/sliding")).read_results()["metrics"])


def test_a_fault_that_a_stored_run_meets_only_later_stops_it_there(written_here, enter):
    enter(written_here(SECOND))
    with pytest.raises(RunFailure, match=r"corrected \(unused parameters: "):
        train(SECOND, "late", "paused/late")
    assert RunFolder(Path("paused/late")).checkpoint_steps() == [0, PAUSE]
    results = train(SECOND, "late", "paused/late", "--set=run.allow_inexact=true").read_results()
    assert results["inexact"] == ["unused parameters"]


@pytest.mark.parametrize(("release", "name"), [(FIRST, "tiny"), (SECOND, "hf")])
def test_a_stored_checkpoint_resumes_in_a_new_folder(written_here, enter, release, name):
    enter(written_here(release))
    run = train(release, name, "again", resume=RunFolder(Path("paused", name)).checkpoint(PAUSE))
    assert_resumed_alike(release, run, RunFolder(Path("finished", name)))


@each(lambda release: release.runs)
def test_launching_a_stored_run_that_has_ended_changes_no_file(stored, enter, capsys, release, name):
    enter(stored(release))
    before = contents(Path("finished", name))
    assert contents(train(release, name, f"finished/{name}").path) == before
    assert "has ended" in capsys.readouterr().out


@each(lambda release: release.exports)
def test_a_stored_export_verifies_and_is_written_again_alike(stored, enter, cm6, release, name):
    enter(stored(release))
    run, *flags = release.exports[name].split()
    assert verify(Path(run), export=Path(name))["first_broken"] is None
    cm6("export", run, *flags, "--out=again")
    (weights,) = Path(name).glob("*.safetensors")
    assert Path("again", weights.name).read_bytes() == weights.read_bytes()
    assert flags or contents(Path("again")) == contents(Path(name))  # transformers writes its own version.


@pytest.mark.parametrize(("release", "name"), [(FIRST, "tiny"), (SECOND, "board")])
def test_a_stored_export_is_a_parent(stored, enter, release, name):
    enter(stored(release))
    child = train(release, name, "child", "--set=train.init_from=export").read_results()
    sha256 = json.loads(Path("export/config.json").read_text())["final_state_sha256"]
    assert child["identity"]["train"]["init_from"] == sha256


def test_a_stored_run_is_branched_and_the_branch_has_the_releases_weights_until_its_empty_step(
    written_here, enter, cm6
):
    enter(written_here(SECOND))
    cm6("branch", *SECOND.branches["branch"].split(), "--out=again")
    launch(request_of(["--config=again/config.yaml", f"--set=run.keep_steps=[{PAUSE}, 5, 6]"]))
    again, theirs = RunFolder(Path("again")), read_checkpoint(RunFolder(Path("paused/branch")).checkpoint(PAUSE))
    paused, before, empty = (read_checkpoint(again.checkpoint(step))["model"] for step in (PAUSE, 5, 6))
    torch.testing.assert_close((paused, empty), (theirs["model"], before), rtol=0, atol=0)


def test_stored_runs_verify_on_any_cpu_and_a_stored_child_tells_of_its_parent(stored, cm6, monkeypatch):
    monkeypatch.chdir(stored(FIRST))
    assert verify(Path("paused/text"))["first_broken"] is None
    assert "Before that, the model had" in cm6("trace", "finished/cpu", "--data=data/chess", "--state=7")
