"""The subcommands that take any kind of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cm6.cli.declaring import Answer, Command, Commands, Flags, preparing, reporting
from cm6.errors import UserError

New = Callable[..., Command]


def engine_commands(group: Any) -> Commands:
    new = partial(Command, group)
    kinds = group.add_parser("prepare", help="make a curriculum").add_subparsers(required=True, metavar="KIND")
    prepare = partial(Command, kinds)
    _add_curricula(new, prepare)
    _add_checks(new)
    _add_experiments(new)
    return Commands(new, prepare, _add_trace(new), _add_eval(new), _add_export(new), _add_blame(new))


def _add_curricula(new: New, prepare: New) -> None:
    arrays = prepare("arrays", "make a curriculum of any named arrays", preparing("cm6.api.preparing:prepare_arrays"))
    arrays.flag("source SOURCE", "an .npz, or a folder of .npy files")
    arrays.out_flags()
    arrays.flag("--validation SOURCE", "held-out rows of the same arrays")
    arrays.flag("--seed N", "of the order", 0)

    mix = new("mix", "make one curriculum of several, by passes or shares, in stages", _mix)
    mix.flag("path RECIPE.yaml")
    mix.out_flags(required=False, passes=False)
    mix.flag("--dry-run", "only report what it would hold")

    answer = reporting("cm6.audit.review:audit_report", "cm6.audit.review:render_audit")
    audit = new("audit", "check a curriculum, and mark it ready if it passes", answer)
    audit.flag("folder DIR")
    audit.flag("--full", "check the legality of every target, not of a sample")


def _mix(flags: Flags) -> Answer:
    recipe = flags.bound("cm6.mix:read_recipe")()
    return flags.prepare("cm6.mix:mix", "cm6.mix:render_mix", recipe=recipe)


def _add_checks(new: New) -> None:
    answer = reporting("cm6.report.inspect:inspect", "cm6.report.inspect:render_inspection")
    inspect = new("inspect", "show what a curriculum holds or what a run has seen", answer)
    inspect.flag("folders RUN_OR_DIR...", "several runs go side by side")
    inspect.page_flag("report.html")
    inspect.run_flags()

    answer = reporting("cm6.report.compare:compare", "cm6.report.compare:render_comparison")
    compare = new("compare", "say whether two runs ended byte-identical, or where they part", answer)
    compare.flag("first RUN_A")
    compare.flag("second RUN_B")

    answer = reporting("cm6.run.replay:replay", "cm6.run.replay:render_replay")
    replay = new("replay", "recompute the steps between two checkpoints and compare the bytes", answer)
    replay.flag("run RUN")
    replay.flag("--from STEP", "default: the one before --to", dest="first")
    replay.flag("--to STEP", "default: the newest checkpoint", dest="last")
    replay.run_flags(code=True)

    answer = reporting("cm6.verify.chain:verify", "cm6.verify.chain:render_verification")
    verify = new("verify", "check the chain from a run's seed and data to its weights", answer)
    verify.flag("run RUN")
    verify.flag("--export DIR", "an export of the run, to check too")
    verify.flag("--full", "recompute every step, and not just the last interval")
    verify.run_flags(code=True)


def _add_experiments(new: New) -> None:
    answer = reporting("cm6.branch.branching:branch", "cm6.branch.branching:render_branch")
    branch = new("branch", "prepare a run that goes on from another's checkpoint, changed", answer)
    branch.flag("run RUN")
    branch.flag("--out NEW", "the new run's folder", required=True)
    branch.flag("--without FILE", "ids of states to withhold, or a trace's CSV")
    branch.flag("--from-step STEP", "withhold them only from this step on")
    branch.flag("--placebo SEED", "withhold as many others instead", dest="placebo_seed")
    branch.flag("--data DIR", "the branch's curriculum, such as a longer mix")
    branch.flag("--set KEY=VALUE", "change a setting", [], action="append", dest="overrides")

    answer = reporting("cm6.branch.effect:effect", "cm6.branch.effect:render_effect")
    effect = new("effect", "measure what a branch's change did, beside placebos", answer)
    effect.flag("run RUN")
    effect.flag("branch BRANCH")
    effect.flag("placebos [PLACEBO...]")
    effect.page_flag("effect.html")
    effect.run_flags(code=True)


def _add_trace(new: New) -> Command:
    trace = new("trace", "find the states of a step, or the steps of some states; give one query", tracing(None))
    trace.flag("run RUN")
    trace.flag("--step N", "list its states by lane; steps count from 1")
    trace.flag("--state N", "list the showings of the state with this id")
    trace.flag("--csv", "print step, lane, state, showing and loss; with no query, of every committed exposure")
    trace.run_flags()
    return trace


def tracing(query: str | None) -> Callable[[Flags], Answer]:
    def answer(flags: Flags) -> Answer:
        if flags["csv"] and flags["json"]:
            raise UserError("--csv can't go with --json. Leave one out.")
        if sum(map(bool, (query, flags.has("step"), flags.has("state")))) > 1:
            raise UserError("A trace takes one query. Leave the others out.")
        return flags.call("cm6.report.trace:trace", query=query and flags.bound(query))

    return answer


def _add_blame(new: New) -> Command:
    about = "name the training data behind a loss, by default that on the validation set"
    blame = new("blame", about, blaming("cm6.api.blaming:about_rows"))
    blame.flag("model RUN")
    blame.run_flags(code=True)
    blame.flag("--rows SOURCE", "arrays like those of training, as an .npz or a folder of .npy files")
    blame.flag("--from-step STEP", "ask only about this step and the later ones", 1)
    blame.flag("--check N", "reruns that test the answer", 8)
    blame.flag("--top N", "states at each end (default: 10), or with --csv only so many harmful ones")
    blame.flag("--csv", "print state, forecast and curriculum, the most harmful first")
    blame.flag("--disk NUMBER", "GB that it may fill in RUN/blame; with fewer, it replays more", 20)
    blame.page_flag("blame.html")
    return blame


def blaming(question: str) -> Callable[[Flags], Answer]:
    def answer(flags: Flags) -> Answer:
        if flags["csv"] and (flags["json"] or flags["html"]):
            raise UserError("--csv can't go with --json or --html. Ask twice: the answer is kept.")
        return flags.call("cm6.blame.answer:blame", question=flags.bound(question))

    return answer


def _add_eval(new: New) -> Command:
    answer = reporting("cm6.api.evaluation:evaluate", "cm6.api.evaluation:render_evaluation")
    score = new("eval", "score a model, by default on its validation set", answer)
    score.model_flags()
    score.flag("other [OTHER]", "a second, for its paired difference")
    score.flag("--rows SOURCE", "arrays like those of training, as an .npz or a folder of .npy files")
    score.flag("--every-checkpoint", "score each one that the run keeps")
    score.flag("--device", default="auto", choices=("auto", "cuda", "cpu"))
    score.loops_flag()
    score.page_flag("eval.html")
    return score


def _add_export(new: New) -> Command:
    answer = reporting("cm6.api.exporting:export", "cm6.store.export:render_export")
    export = new("export", "write the weights as safetensors with their config", answer)
    export.flag("model RUN", "a run, one checkpoint, or the folder of an export")
    export.flag("--out DIR", "a new folder (default: RUN/export, or RUN/hf)")
    export.run_flags(code=True)
    return export
