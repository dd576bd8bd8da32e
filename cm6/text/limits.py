"""The largest sizes that the text commands take. docs/own-data.md and docs/text.md state them."""

from numbers import Integral

from cm6.errors import UserError

MAX_VOCABULARY = 2**21  # twice that of the largest published tokenizers
MAX_BLOCK_SIZE = 2**24
MAX_STRIDE = 2**32
MAX_WINDOWS = 2**32
MAX_WORKERS = 1024
MAX_LINE = 100_000_000  # characters, like the two below
MAX_SCORED_DOCUMENT = 5_000_000
MAX_SCORED_CHARACTERS = 200_000_000
MAX_SAMPLED_TOKENS = 1_000_000
MAX_TEMPERATURE = 1000


def whole(flag: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{flag} must be a whole number from {least} to {most:,}.")
    return int(value)
