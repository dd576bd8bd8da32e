"""The `cm6` command. Importing this package is quick, so that `cm6 train` catches signals as early as `train.py`."""

import sys
from collections.abc import Sequence

from cm6 import train


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["train"]:
        return train.main(arguments[1:], program="cm6 train")
    from cm6.cli.answering import answer

    return answer(arguments)
