"""Reads YAML within limits. A few hundred bytes of aliases can stand for more values than any machine holds."""

from pathlib import Path
from typing import Any

import yaml

from cm6.errors import UserError

_DEEPEST, _MOST_VALUES, _MOST_BYTES = 16, 100_000, 1 << 20


class _Loader(yaml.BaseLoader):
    """The parser's time grows with the square of the depth, so that is refused as it goes."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def composed(source: str | bytes, where: object) -> yaml.Node | None:
    """It may raise yaml.YAMLError."""
    too_much = UserError(
        f"{where} is nested more than {_DEEPEST} deep, or has more than {_MOST_VALUES:,} values with its aliases "
        "written out. Settings need neither."
    )
    try:
        root = yaml.compose(source, Loader=_Loader)
    except RecursionError:
        raise too_much from None
    level, count = [root] if root else [], 0
    for _ in range(_DEEPEST):
        inner = [node for node in level if isinstance(node, yaml.CollectionNode)]
        if (count := count + sum(len(node.value) for node in inner)) > _MOST_VALUES:
            raise too_much
        level = [
            part for node in inner for item in node.value for part in (item if isinstance(item, tuple) else [item])
        ]
    if level:
        raise too_much
    return root


def read_yaml(path: Path) -> yaml.Node | None:
    with path.open("rb") as file:
        if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise UserError(f"{path} has more than {_MOST_BYTES:,} bytes, so it is no file of settings.")
    try:
        return composed(content, path)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Indent with spaces and save it as UTF-8.\n{error}") from error
