"""What the trainer asks of a model. docs/own-data.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor, nn

from cm6.nn.trunk import Trunk

# What a model makes of a batch of contexts: given M pairs of from- and to-square for each, the logits of the three
# targets along each pair. Training asks about one pair, and choosing a move asks about all the legal ones at once.
Continuations = Callable[[Tensor], Tensor]


class Model(nn.Module, ABC):
    trunk: Trunk

    @abstractmethod
    def embed(self, x_BT: Tensor) -> Tensor:
        """The trunk's input."""

    @abstractmethod
    def predict(self, h_BTD: Tensor, x_BT: Tensor) -> Tensor:
        """Logits in fp32 by row, target and class. None may depend on its own target or a later one."""

    @abstractmethod
    def read(self, context_BT: Tensor) -> Continuations:
        """For choosing a move. It must agree with `forward` on the context followed by each pair."""

    def forward(self, x_BT: Tensor) -> Tensor:
        return self.predict(self.trunk(self.embed(x_BT)), x_BT)
