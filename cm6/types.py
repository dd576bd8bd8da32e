"""Names for the types that every part uses."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Report = dict[str, Any]  # what a command prints with --json
Rows = dict[str, Array]  # arrays of one length, by name
Scalars = dict[str, float]  # by TensorBoard's tags
Scores = dict[str, dict[str, float]]  # states, the loss and the metrics, for each part of a set that has any states
