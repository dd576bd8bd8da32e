"""Entries of a run's schedule in plain values: the state, its position and origin, and what the run made of it."""

from functools import lru_cache
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.readers.encoder import decode_position
from cm6.chess.readers.lines import move_of
from cm6.chess.rows import KINDS, PHASES, Array
from cm6.data.folder import Curriculum
from cm6.errors import UserError
from cm6.store.losses import read_losses
from cm6.store.record import Record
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
            "target": _target_text(curriculum, curriculum.ties_of(state)[tie].tolist()),
            "loss": None if np.isnan(loss) else loss,
            "committed": entry < record.cursor,
        }
        for entry, (state, showing, tie), step, lane, loss in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _describe_state(curriculum: Curriculum, state: int) -> dict[str, Any]:
    """Only cm6's own chess rows have a FEN and a game. A window has its first token, and other rows only a file."""
    manifest, fen = curriculum.manifest, None
    file, game, ply = curriculum.origin[state].tolist()
    origin = {"file": manifest.origin_files[file]} | ({"token": state * manifest.stride} if manifest.stride else {})
    if manifest.rows.layout == context.LAYOUT:
        fen = f"{_fen_of(tuple(curriculum.x[state, : context.FIFTY.slot + 1].tolist()))} {1 + ply // 2}"
        origin |= {"game": game, "ply": ply}
    return {
        "state": state,
        "fen": fen,
        "ties": [_target_text(curriculum, target) for target in curriculum.ties_of(state).tolist()],
        "source": int(curriculum.source[state]),
        "phase": PHASES[curriculum.phase[state]],
        "kind": KINDS[curriculum.kind[state]],
        "origin": origin,
    }


@lru_cache(maxsize=128)  # A common opening has many thousands of states.
def _fen_of(slots: tuple[int, ...]) -> str:
    """All but the move number."""
    return decode_position(np.array(slots)).fen().rpartition(" ")[0]


def _target_text(curriculum: Curriculum, target: list[int]) -> str:
    rows = curriculum.manifest.rows
    return rows.text_of(target) if rows.block_size else move_of(target).uci()


def require_chess(curriculum: Curriculum, flag: str) -> None:
    if curriculum.manifest.rows.layout != context.LAYOUT:
        raise UserError(f"{flag} needs a curriculum from `cm6 prepare chess`. On this one, use --step or --state.")


def origin_text(showing: dict[str, Any]) -> str:
    return ", ".join(value if key == "file" else f"{key} {value}" for key, value in showing["origin"].items())


def short_target(showing: dict[str, Any]) -> str:
    return showing["target"][:40].replace("\n", "\\n")


def showings_table(showings: list[dict[str, Any]]) -> str:
    """Ids have no thousands separators, so that they can be pasted into --state."""
    rows: list[tuple[Cell, ...]] = [
        (
            *("never" if showing[key] is None else str(showing[key]) for key in ("step", "lane", "state")),
            f"{showing['kind']} {showing['showing']}" if showing["kind"] != "ordinary" else "ordinary",
            *(str(number) for number in (showing["tie"], len(showing["ties"]))),
            short_target(showing),
            "" if showing["loss"] is None else f"{showing['loss']:.4f}",
            "yes" if showing["committed"] else "no",
            showing["fen"] or "",
            origin_text(showing),
        )
        for showing in showings
    ]
    return table(
        rows, ("step", "lane", "state", "showing", "tie", "ties", "target", "loss", "committed", "FEN", "origin")
    )
