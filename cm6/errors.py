"""The two ways in which cm6 stops on purpose."""


class UserError(Exception):
    """A mistake that the user can mend. The message names its cause and its remedy; the exit status is 2."""


class RunFailure(Exception):
    """A fault in a run that was under way, such as a full disk or a non-finite loss. The exit status is 1."""


def explain(error: BaseException) -> str:
    """One message for people. An error from the system names the file and the cause; others also name their type."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, UserError | RunFailure) else f"{type(error).__name__}: {error}"
