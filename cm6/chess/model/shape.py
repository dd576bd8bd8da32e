"""The settings of the board model. A config is read without torch."""

from typing import Annotated, Any

from pydantic import Field

from cm6.config.settings import Shape


class BoardShape(Shape):
    listed_if_set = Shape.listed_if_set | {"tactics", "lookahead", "value_weight"}

    geometry_bias: Annotated[float, Field(ge=-1e4, le=1e4)] = 4.0
    tactics: bool = False
    lookahead: Annotated[int, Field(ge=0, le=256)] = 0
    value_weight: Annotated[float, Field(ge=0, le=1e4)] = 0.0

    def anatomy(self) -> dict[str, Any]:
        return super().anatomy() | {"geometry_bias": None, "value_weight": "above 0" if self.value_weight else 0}
