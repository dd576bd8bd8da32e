"""The two ways in which cm6 stops on purpose."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real


class UserError(Exception):
    """A mistake that the user can fix. The message names its cause and its remedy; the exit status is 2."""


class MissingExtra(UserError):
    """A library from one of cm6's extras isn't installed. That says nothing about the run or the data in hand."""


class RunFailure(Exception):
    """A fault in a run that was under way, such as a full disk or a non-finite loss. The exit status is 1."""


DIAGNOSE = (
    "To find the cause, run `cm6 diagnose RUN` on the run's folder. For a Dataset, call cm6.Run(path, dataset, Task, "
    "validation=..., collate=...).diagnose() with what cm6.fit had. If some samples are the cause, its --out makes a "
    "branch that goes on without them."
)


def explain(error: BaseException) -> str:
    """One message for people. An error from the system names the file and the cause; others also name their type."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, UserError | RunFailure) else f"{type(error).__name__}: {error}"


def whole(flag: str, value: object, most: int = 2**63 - 1, least: int = 0) -> int:
    """A command's number, which from Python may be anything. 5e5 will do."""
    if not isinstance(value, Real) or not least <= value <= most or value % 1:  # type: ignore[operator]
        raise UserError(f"{flag} must be a whole number from {least} to {most:,}.")
    return int(value)  # type: ignore[call-overload]


@contextmanager
def as_mistakes() -> Iterator[None]:
    """For the Python API, where a missing file is a mistake just as it is on the command line."""
    try:
        yield
    except OSError as error:
        raise UserError(explain(error)) from error


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Put this round the imports of what one of cm6's extras installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        raise MissingExtra(
            f"This needs {library}, from the extra cm6[{extra}]. In cm6's checkout, run: pip install '.[{extra}]'"
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Of the host. torch's allocator, its C++ and Python's threads all say so in a plain RuntimeError."""
    if isinstance(error, RuntimeError):
        signs = "can't allocate memory", "Cannot allocate memory", "bad_alloc", "can't start new thread"
        return any(sign in str(error) for sign in signs)
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
