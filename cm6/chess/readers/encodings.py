"""The encoding of games and books, which is the user's to name. Nothing guesses it."""

import io

from cm6.errors import UserError

DEFAULT_ENCODING = "utf-8"
UNDECODED = "\ufffd"  # stands for bytes that the encoding doesn't have
ADVICE = "some bytes can't be decoded. Name the file's encoding with --encoding, such as cp1252"


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError) as error:
        raise UserError(f"--encoding takes a name such as utf-8, cp1252 or utf-16, not {encoding!r}.") from error
