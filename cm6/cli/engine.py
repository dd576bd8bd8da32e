"""The subcommands that take any kind of samples."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from cm6.cli.declaring import Answer, Answering, Command, Commands, Flags, preparing, reporting
from cm6.cli.listing import Job, Listing
from cm6.errors import UserError

New = Callable[..., Command]

_LIST = "the samples to exclude: one id to a line, or a CSV from `cm6 trace` or `cm6 blame`"
_ROWS = "use the loss on these samples: arrays like those of training, as an .npz or a folder of .npy files"


def engine_commands(listing: Listing) -> Commands:
    def new(name: str, about: str, answer: Answering, reports: bool = True, job: Job = Job.USE) -> Command:
        listing.add(job, name, about)
        return Command(listing.subparsers.add_parser(name, description=about, allow_abbrev=False), answer, reports)

    _add_train(listing)
    _add_sbatch(partial(new, job=Job.TRAIN))
    prepare = _add_prepare(listing)
    _add_curricula(partial(new, job=Job.PREPARE), prepare)
    _add_inspect(partial(new, job=Job.LOOK))
    trace = _add_trace(partial(new, job=Job.LOOK))
    _add_checks(partial(new, job=Job.CHECK))
    blame = _add_blame(partial(new, job=Job.EXPLAIN))
    effect = _add_effect(partial(new, job=Job.EXPLAIN))
    _add_diagnose(partial(new, job=Job.EXPLAIN))
    _add_branch(partial(new, job=Job.EXPLAIN))
    with_targets = {blame: _blaming, effect: _effect_on}
    return Commands(new, prepare, trace, _add_eval(new), _add_export(new), blame, with_targets)


def _add_train(listing: Listing) -> None:
    """Only its name. `cm6.cli.main` hands its flags to the trainer, before this module is imported."""
    listing.add(Job.TRAIN, "train", "train a model, or resume a run; it also runs under torchrun")
    listing.subparsers.add_parser("train")


def _add_sbatch(new: New) -> None:
    answer = reporting("cm6.slurm.script:write_script", "cm6.slurm.script:render_script")
    sbatch = new("sbatch", "write the batch script that runs your script or a cm6 command under SLURM", answer)
    sbatch.flag("--out FILE", "the file to create", Path("train.sbatch"))


def _add_prepare(listing: Listing) -> New:
    about = "make a curriculum: a folder of prepared samples with their schedule (the order of training)"
    listing.add(Job.PREPARE, "prepare", about)
    kinds = listing.subparsers.add_parser("prepare", description=about).add_subparsers(required=True, metavar="KIND")

    def prepare(name: str, about: str, answer: Answering) -> Command:
        return Command(kinds.add_parser(name, help=about, description=about, allow_abbrev=False), answer)

    return prepare


def _add_curricula(new: New, prepare: New) -> None:
    arrays = prepare(
        "arrays",
        "make a curriculum from named NumPy arrays, with one row for each sample",
        preparing("cm6.api.preparing:prepare_arrays"),
    )
    arrays.flag("source SOURCE", "the training samples, as an .npz or a folder of .npy files")
    arrays.out_flags()
    arrays.flag("--validation SOURCE", "validation samples, in arrays of the same names, types and shapes")
    arrays.flag("--seed N", "the seed that shuffles the samples", 0)

    mix = new("mix", "combine several curricula into one, in stages, by epochs or by shares", _mix)
    mix.flag("path RECIPE.yaml", "a YAML file that lists the stages, and the curricula in each stage")
    mix.out_flags(required=False, passes=False)
    mix.flag("--dry-run", "report what the mix would hold, and write nothing")

    answer = reporting("cm6.audit.review:audit_report", "cm6.audit.review:render_audit")
    audit = new("audit", "check a curriculum's files, and mark it ready for training if it passes", answer)
    audit.flag("folder DIR", "the curriculum's folder")
    audit.flag("--full", "check that every target is legal, and not just a subset of them")


def _mix(flags: Flags) -> Answer:
    recipe = flags.bound("cm6.mix:read_recipe")()
    return flags.prepare("cm6.mix:mix", "cm6.mix:render_mix", recipe=recipe)


def _add_inspect(new: New) -> None:
    answer = reporting("cm6.report.inspect:inspect", "cm6.report.inspect:render_inspection")
    inspect = new("inspect", "show what a curriculum holds or what a run has trained on", answer)
    inspect.flag(
        "folders RUN_OR_DIR...", "a curriculum, run folders, or a folder of runs; several runs are shown side by side"
    )
    inspect.page_flag("report.html")
    inspect.run_flags()


def _add_checks(new: New) -> None:
    answer = reporting("cm6.report.compare:compare", "cm6.report.compare:render_comparison")
    compare = new("compare", "say whether two runs ended bitwise identical, or where they first differ", answer)
    compare.flag("first RUN_A", "a run folder")
    compare.flag("second RUN_B", "the run folder to compare it with")

    answer = reporting("cm6.run.replay:replay", "cm6.run.replay:render_replay")
    replay = new(
        "replay", "recompute the steps between two checkpoints and check that the result is bitwise identical", answer
    )
    replay.flag("run RUN", "the run folder")
    replay.flag(
        "--from STEP", "the step of the checkpoint to start from (default: the checkpoint before --to)", dest="first"
    )
    replay.flag("--to STEP", "the step of the checkpoint to end at (default: the newest)", dest="last")
    replay.run_flags(code=True)

    answer = reporting("cm6.verify.chain:verify", "cm6.verify.chain:render_verification")
    verify = new("verify", "check that a run's weights follow from its seed, settings and data", answer)
    verify.flag("run RUN", "the run folder")
    verify.flag("--export DIR", "an export of the run, to check too")
    verify.flag(
        "--full", "recompute every step, and not just the steps before the last checkpoint and around each resume"
    )
    verify.run_flags(code=True)


def _add_branch(new: New) -> None:
    answer = reporting("cm6.branch.branching:branch", "cm6.branch.branching:render_branch")
    branch = new(
        "branch",
        "set up a run that resumes from another run's checkpoint, with samples excluded or settings changed",
        answer,
    )
    branch.flag("run RUN", "the run to branch from")
    branch.flag("--out NEW", "the new run's folder", required=True)
    branch.flag("--without FILE", _LIST)
    branch.flag("--from-step STEP", "exclude those samples only from this step on")
    branch.flag(
        "--placebo SEED",
        "as a control, exclude as many other, comparable samples instead, chosen with this seed",
        dest="placebo_seed",
    )
    branch.flag(
        "--at STEP", "make the change only from this step on; --set then takes rates, decay, clipping and batch size"
    )
    branch.flag("--data DIR", "the curriculum that the branch trains on, such as a longer mix (default: the run's)")
    branch.flag(
        "--set KEY=VALUE",
        "change a setting, such as train.lr=1e-4; may be repeated",
        [],
        action="append",
        dest="overrides",
    )


def _add_effect(new: New) -> Command:
    about = "measure how a loss changes if the run is trained without some samples, compared with placebos"
    effect = new("effect", about, _effect_on("cm6.api.blaming:about_rows"))
    effect.flag("model RUN", "the run folder")
    effect.flag("branches [BRANCH...]", "in place of --without: a branch that you have trained, and then its placebos")
    effect.flag("--without FILE", _LIST)
    effect.flag("--placebos N", "how many reruns exclude as many other samples, to show the drift (default: 4)")
    effect.flag("--from-step STEP", "exclude the samples only from this step on")
    effect.flag("--rows SOURCE", f"{_ROWS} (default: the validation set)")
    effect.page_flag("effect.html")
    effect.run_flags(code=True)
    return effect


def _effect_on(question: str) -> Answering:
    return lambda flags: flags.call("cm6.effect.command:effect", question=flags.bound(question, required=False))


def _add_diagnose(new: New) -> None:
    about = "find why a run's loss jumped or is not finite: some samples, the model's state, or the hardware"
    diagnose = new("diagnose", about, lambda flags: flags.call("cm6.diagnose.command:diagnose"))
    diagnose.flag("model RUN", "the run folder; the run may be training, or have failed or ended")
    diagnose.flag("--step N", "explain the jump near this step (default: the first large one)")
    diagnose.flag("--out NEW", "if some samples are the cause, set up a branch that goes on without them")
    diagnose.page_flag("diagnosis.html")
    diagnose.run_flags(code=True)


def _add_trace(new: New) -> Command:
    trace = new(
        "trace", "list the samples of a step, or the steps that trained on some samples; give one query", tracing(None)
    )
    trace.flag("run RUN", "the run folder")
    trace.flag("--step STEPS", "list the samples of a step, or of a range such as 40-45, by lane (micro-batch)")
    trace.flag("--state N", "list each time that the sample with this id is trained on")
    trace.flag(
        "--csv",
        (
            "print CSV with the columns step, lane (the micro-batch), state (the sample id), showing (which time the "
            "sample is trained on) and loss, then weight if the task gives weights, and curriculum after a query; "
            "with no query, list all that was trained on up to the newest checkpoint"
        ),
    )
    trace.run_flags()
    return trace


def tracing(query: str | None) -> Callable[[Flags], Answer]:
    def answer(flags: Flags) -> Answer:
        if flags["csv"] and flags["json"]:
            raise UserError("--csv can't be combined with --json. Leave one out.")
        if sum(map(bool, (query, flags.has("step"), flags.has("state")))) > 1:
            raise UserError("A trace takes one query. Leave the others out.")
        return flags.call("cm6.report.trace:trace", query=query and flags.bound(query))

    return answer


def _add_blame(new: New) -> Command:
    about = "find the training samples that most raised or lowered a loss, by default the validation loss"
    blame = new("blame", about, _blaming("cm6.api.blaming:about_rows"))
    blame.flag("model RUN", "the run folder")
    blame.run_flags(code=True)
    blame.flag("--rows SOURCE", _ROWS)
    blame.flag("--from-step STEP", "forecast the effect of excluding each sample from this step on", 1)
    blame.flag(
        "--check N",
        "how many placebos (reruns without other samples) test the two lists; 0 skips the test",
        4,
    )
    blame.flag(
        "--top COUNT",
        (
            "how many of the most harmful and of the most helpful samples to test and list, such as 60 or 5%% "
            "(default: test 1%% of the samples, and list 10 at most); with --csv, list only this many harmful ones"
        ),
    )
    blame.flag(
        "--csv",
        "print CSV with the columns state (the sample id), forecast and curriculum, the most harmful sample first",
    )
    blame.flag(
        "--disk NUMBER", "the disk space in GB that blame may use in RUN/blame; with less, it keeps fewer states", 20
    )
    blame.page_flag("blame.html")
    return blame


def _blaming(question: str) -> Callable[[Flags], Answer]:
    def answer(flags: Flags) -> Answer:
        if flags["csv"] and (flags["json"] or flags["html"] or flags["by_token"]):
            raise UserError(
                "--csv can't be combined with --json, --html or --by-token. Run the command once for each: the answer "
                "is saved, so the second time is quick."
            )
        return flags.call("cm6.blame.listing:blame", question=flags.bound(question))

    return answer


def _add_eval(new: New) -> Command:
    answer = reporting("cm6.api.evaluation:evaluate", "cm6.api.evaluation:render_evaluation")
    score = new("eval", "score a model, by default on its validation set", answer)
    score.model_flags()
    score.flag("other [OTHER]", "a second model, to compare with the first on the same samples")
    score.flag("--rows SOURCE", _ROWS)
    score.flag("--every-checkpoint", "score every checkpoint that the run keeps")
    score.flag(
        "--device",
        "where to run the model; auto takes a GPU if there is one",
        default="auto",
        choices=("auto", "cuda", "cpu"),
    )
    score.loops_flag()
    score.page_flag("eval.html")
    return score


def _add_export(new: New) -> Command:
    answer = reporting("cm6.api.exporting:export", "cm6.store.export:render_export")
    export = new("export", "write the weights as safetensors with their config", answer)
    export.flag("model RUN", "a run folder, a checkpoint file, or the folder of an export")
    export.flag("--out DIR", "the folder to create (default: RUN/export, or RUN/hf)")
    export.run_flags(code=True)
    return export
