"""Names for the types that every part uses."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Rows = dict[str, Array]  # arrays of one length, by name
