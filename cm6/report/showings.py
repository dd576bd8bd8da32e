"""Entries of a run's schedule in plain values: the state, its position and origin, and what the run made of it."""

from typing import Any

import numpy as np

from cm6.curriculum.folder import Curriculum
from cm6.readers.encoder import decode_position, move_of
from cm6.rows import KINDS, PHASES, Array
from cm6.run.losses import read_losses
from cm6.run.record import Record
from cm6.tables import Cell, table


def describe_entries(record: Record, entries: Array) -> list[dict[str, Any]]:
    """An entry past the end of the plan has no step or lane, and one that is still to come has no loss."""
    curriculum, planned = record.curriculum, record.plan.cursor(record.plan.steps)
    columns = (
        entries,
        curriculum.schedule[entries],
        *record.plan.locate(entries),
        read_losses(record.folder.losses, entries),
    )
    return [
        _describe_state(curriculum, state)
        | {
            "entry": entry,
            "step": step if entry < planned else None,
            "lane": lane if entry < planned else None,
            "showing": showing,
            "tie": tie,
            "target": move_of(curriculum.ties_of(state)[tie].tolist()).uci(),
            "loss": None if np.isnan(loss) else loss,
            "committed": entry < record.cursor,
        }
        for entry, (state, showing, tie), step, lane, loss in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _describe_state(curriculum: Curriculum, state: int) -> dict[str, Any]:
    file, game, ply = curriculum.origin[state].tolist()
    board = decode_position(curriculum.x[state])
    board.fullmove_number = 1 + ply // 2
    return {
        "state": state,
        "fen": board.fen(),
        "ties": [move_of(target).uci() for target in curriculum.ties_of(state).tolist()],
        "source": int(curriculum.source[state]),
        "phase": PHASES[curriculum.phase[state]],
        "kind": KINDS[curriculum.kind[state]],
        "origin": {"file": curriculum.manifest.origin_files[file], "game": game, "ply": ply},
    }


def origin_text(showing: dict[str, Any]) -> str:
    return "{file}, game {game}, ply {ply}".format_map(showing["origin"])


def showings_table(showings: list[dict[str, Any]]) -> str:
    """Ids have no thousands separators, so that they can be pasted into --state."""
    rows: list[tuple[Cell, ...]] = [
        (
            *("never" if showing[key] is None else str(showing[key]) for key in ("step", "lane", "state")),
            f"{showing['kind']} {showing['showing']}" if showing["kind"] != "ordinary" else "ordinary",
            f"{showing['tie']} of {len(showing['ties'])}",
            showing["target"],
            "" if showing["loss"] is None else f"{showing['loss']:.4f}",
            "yes" if showing["committed"] else "no",
            showing["fen"],
            origin_text(showing),
        )
        for showing in showings
    ]
    return table(rows, ("step", "lane", "state", "showing", "tie", "target", "loss", "committed", "FEN", "origin"))
