"""The trainer's command line."""

import argparse
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from cm6.errors import RunFailure, UserError, explain
from cm6.signals import Signals, die_with_launcher

if TYPE_CHECKING:
    from cm6.config.loading import Request

_SCRIPT = "train.py"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parser(program: str = _SCRIPT) -> argparse.ArgumentParser:
    # torchrun claims any abbreviation of its own flags, even after the script: no flag here may be --run, --log or --n.
    parser = _Parser(
        prog=program,
        description=(
            "Train a model, or resume the run in the run folder. For several processes, launch with torchrun: "
            "torchrun --nproc_per_node=2 -m cm6 train ..."
        ),
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a YAML file of settings, or the name of a config that comes with cm6, such as cpu",
    )
    parser.add_argument(
        "--data", metavar="DIR", help="the curriculum to train on, a folder from `cm6 prepare` (the setting run.data)"
    )
    parser.add_argument(
        "--run-dir", metavar="RUN", help="the run folder, for checkpoints, logs and results (the setting run.dir)"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, such as train.lr=1e-3; may be repeated",
    )
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="resume from this checkpoint, and not from the newest"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="try a few steps and report memory and run time, without writing to the run folder",
    )
    parser.add_argument("--json", action="store_true", help="with --check, print the result as one JSON object")
    # torch.distributed.launch passes this, and sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None, program: str = _SCRIPT) -> int:
    signals = Signals()
    signals.listen()
    die_with_launcher()
    try:
        _run(argv, signals, program)
        return 0
    except KeyboardInterrupt:
        status = 130
    except (UserError, RunFailure, OSError) as error:
        # Every process meets the same mistake, so one on each node tells of it.
        if os.environ.get("LOCAL_RANK", "0") == "0" or not isinstance(error, UserError):
            print(f"cm6: error: {explain(error)}", file=sys.stderr, flush=True)
        status = 1 if isinstance(error, RunFailure) else 2
    except Exception:
        traceback.print_exc()
        status = 1
    finally:
        signals.ignore()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # An orderly exit shuts NCCL down, which waits for the other processes while they wait for this one.
        os._exit(status)
    return status


def request_of(argv: Sequence[str] | None) -> "Request":
    """The settings that a command line asks for."""
    from cm6.config.loading import read_request

    arguments = _parser().parse_args(argv)
    paths = {"run.data": arguments.data, "run.dir": arguments.run_dir}
    request = read_request(arguments.config, arguments.set, {key: path for key, path in paths.items() if path})
    return request.in_a_sweep()


def _import_the_trainer() -> None:
    """Out of the garbage collector's sight, which would spend seconds on torch's objects, now and at the exit."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("cm6.run.launch")
        gc.freeze()
        gc.enable()


def _run(argv: Sequence[str] | None, signals: Signals, program: str) -> None:
    arguments, request = _parser(program).parse_args(argv), request_of(argv)
    request.config()  # A mistake in it is told before torch has loaded.
    _import_the_trainer()
    if arguments.check:
        from cm6.train.dry_run import check

        signals.release()  # There is nothing to save.
        check(request, arguments.resume, arguments.json)
    else:
        from cm6.run.launch import launch

        launch(request, arguments.resume, signals)
