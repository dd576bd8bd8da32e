"""What a report says of a model's earlier training, so that none takes one run for the whole of its past."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cm6.config.settings import TrainSettings
from cm6.data.plan import Plan
from cm6.data.withheld import withholding
from cm6.errors import UserError
from cm6.files import read_json
from cm6.store.folder import RunFolder
from cm6.store.identity import understood
from cm6.store.lineage import Ancestor, lineage, pretrained_sha256
from cm6.store.record import Record, find_curriculum, withheld_by
from cm6.tables import printable

Answer = tuple[dict[str, Any], str]


def described(ancestors: Sequence[Ancestor]) -> list[dict[str, Any]]:
    return [ancestor.model_dump(exclude={"identity"}) | {"found": bool(ancestor.found)} for ancestor in ancestors]


def earlier_text(ancestor: dict[str, Any]) -> str:
    """Of one that `described` gave."""
    steps = "an unknown number of" if ancestor["step"] is None else f"{ancestor['step']:,}"
    place = f"{'in' if ancestor['found'] else 'last seen in'} {ancestor['path']}" if ancestor["path"] else "somewhere"
    return printable(f"{steps} steps {place}")


def pretrained_text(sha256: str) -> str:
    return f"pretrained weights (sha256 {sha256:.12}), which have a past that cm6 can't see"


def pretrained_note(sha256: str) -> str:
    return f"The model began from {pretrained_text(sha256)}. It may have seen this there."


def with_earlier_training(record: Record, answer: Answer, ask: Callable[[Record], Answer] | None) -> Answer:
    """Add each ancestor's answer to the same question, as of the step whose weights it gave. `ask` may refuse."""
    identity = read_json(record.folder.identity)
    ancestors = lineage(record.folder.path, identity)
    earlier, texts = described(ancestors), [answer[1]]
    for ancestor, part in zip(ancestors, earlier, strict=True):
        part["answer"], text = None, "It is not included above."
        try:
            if ask:
                part["answer"], text = ask(_record_of(ancestor, record))
        except UserError as error:
            text = printable(f"It was NOT checked, so the model may have seen this there. {error}")
        texts.append(f"Before that, the model had {earlier_text(part)}.\n{text}")
    if sha256 := pretrained_sha256(identity, ancestors):
        texts.append(pretrained_note(sha256))
    return answer[0] | {"earlier_training": earlier, "pretrained_sha256": sha256}, "\n\n".join(texts)


def _record_of(ancestor: Ancestor, child: Record) -> Record:
    """On the child's curriculum, even one that is gone can answer, though without its losses."""
    found, identity = ancestor.found, ancestor.identity
    if identity is None or ancestor.step is None:
        raise UserError("Nothing more is known of it.")
    curriculum = child.curriculum
    if identity["curriculum"]["sha256"] != curriculum.manifest.hashes():
        if not (found and RunFolder(found).config.is_file()):
            raise UserError("It was on another curriculum, which only its run folder can name.")
        curriculum = find_curriculum(found, identity, None)
    folder = RunFolder(found or Path(os.devnull))
    curriculum = withholding(curriculum, withheld_by(folder, identity))
    plan = Plan(len(curriculum.schedule), understood(TrainSettings, identity["train"]))
    return Record(folder, curriculum, plan, ancestor.step)
