import os
import signal


def kill_if_asked():
    """With KILL_AT=N, this worker saves its unfinished work at every step, and dies at the Nth report of progress."""
    from cm6.reruns import rerun
    from cm6.reruns.progress import Progress

    def advance(*arguments, advance=Progress.advance, calls=[]):  # noqa: B006
        calls.append(advance(*arguments))
        if os.environ.get("KILL_AT") == str(len(calls)):
            os.kill(os.getpid(), signal.SIGKILL)

    Progress.advance, rerun.SAVE_SECONDS = advance, -1 if "KILL_AT" in os.environ else 99
