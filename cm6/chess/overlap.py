"""`cm6 trace --games`: how much of a test set a run has trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.context import position_hashes
from cm6.chess.decisions import Decisions
from cm6.chess.readers.batches import GameBatch, find_games, game_batches
from cm6.chess.readers.encoder import encode
from cm6.chess.readers.encodings import DEFAULT_ENCODING
from cm6.chess.readers.folders import passed_over
from cm6.chess.readers.tally import Tally, unread_lines
from cm6.chess.rows import CONTEXT_SLOTS, OPENING, PHASES
from cm6.chess.trace import chess_leaves
from cm6.data.curriculum import Curriculum, entries_of
from cm6.data.gather import gather
from cm6.errors import UserError
from cm6.hashing import among, hash_slots, mix
from cm6.parallel import worker_processes
from cm6.store.record import Record
from cm6.tables import table
from cm6.types import Array

_MATCHES = {"position": "the position", "move": "with this move", "context": "in this very context"}
_MOVE = np.dtype([*((name, "u8") for name in _MATCHES), ("game", "i8"), ("phase", "u1")])


def _read_games(paths: Sequence[Path], encoding: str) -> tuple[Tally, Array]:
    others: dict[Path, str] = {}
    files = find_games(paths, others)
    tally, parts = Tally(passed_over=passed_over(others, files)), []
    with worker_processes() as workers:
        for counted, part in workers.run(partial(_read, games) for games in game_batches(files, encoding=encoding)):
            tally.add(counted)
            parts.append(part)
    moves = np.concatenate(parts)
    if len(moves) == 0:
        raise UserError(tally.explain_none_used())
    return tally, moves


def _entries_near(curriculum: Curriculum, leaves: list[tuple[int, Decisions]], moves: Array) -> Iterator[Array]:
    """Those with a position of these moves, in chunks."""
    return entries_of(curriculum, np.concatenate([leaf.may_have(moves["position"]) for _, leaf in leaves]))


def states_of_games(curriculum: Curriculum, paths: Sequence[Path], encoding: str = DEFAULT_ENCODING) -> Array:
    """The states that are a move of these games in its very context."""
    leaves, found = chess_leaves(curriculum, "--games"), []
    moves = _read_games(paths, encoding)[1]
    for entries in _entries_near(curriculum, leaves, moves):
        shown = gather(replace(curriculum, withheld=None), entries)
        found.append(shown.ids[among(_hashed(shown.x, shown.y)["context"], moves["context"])])
    return np.unique(np.concatenate(found))


def trace_games(record: Record, paths: Sequence[Path], encoding: str = DEFAULT_ENCODING) -> dict[str, Any]:
    curriculum, leaves = record.curriculum, chess_leaves(record.curriculum, "--games")
    tally, moves = _read_games(paths, encoding)
    near = _entries_near(curriculum, leaves, moves)
    fed = [_hashed(shown.x, shown.y) for shown in (gather(curriculum, record.exposed(entries)) for entries in near)]
    trained = {name: among(moves[name], np.concatenate([part[name] for part in fed])) for name in _MATCHES}

    def counts(rows: Array) -> dict[str, int]:
        return {"plies": int(rows.sum())} | {f"{name}_trained": int(trained[name][rows].sum()) for name in _MATCHES}

    return counts(np.ones(len(moves), bool)) | {
        "committed_step": record.step,
        "games_read": tally.games["read"],
        "games_used": tally.used,
        "games_trained": len(np.unique(moves["game"][trained["context"] & (moves["phase"] != OPENING)])),
        **tally.losses(),
        "by_phase": {name: counts(moves["phase"] == value) for value, name in enumerate(PHASES)},
    }


def _read(games: GameBatch) -> tuple[Tally, Array]:
    replayed = games.replay()
    rows = encode(replayed.lines)
    moves = _hashed(rows.x, rows.y)
    moves["game"], moves["phase"] = replayed.ids[replayed.lines.line], rows.phase
    return replayed.tally, moves


def _hashed(x: Array, y: Array) -> Array:
    """The source is left out of a context, since a test set doesn't say which it would be."""
    moves = np.zeros(len(x), _MOVE)
    moves["position"] = position_hashes(x)
    moves["move"] = mix(moves["position"], hash_slots(y))
    moves["context"] = mix(moves["move"], hash_slots(np.delete(x[:, :CONTEXT_SLOTS], context.SOURCE.slot, axis=1)))
    return moves


def render_overlap(report: dict[str, Any]) -> str:
    rows = [
        (
            name,
            part["plies"],
            *(f"{part[f'{m}_trained']:,} ({part[f'{m}_trained'] / part['plies']:.1%})" for m in _MATCHES),
        )
        for name, part in ({"all": report} | report["by_phase"]).items()
        if part["plies"]
    ]
    skipped = "".join(f"\n{count:,} game(s) skipped: {reason}." for reason, count in sorted(report["skipped"].items()))
    skipped += "".join(f"\n{line}" for line in unread_lines(report))
    header = f"Trained on by step {report['committed_step']:,}", "plies", *_MATCHES.values()
    return (
        f"{table(rows, header)}\n\n"
        f"{report['games_trained']:,} of the {report['games_used']:,} usable games have a move past the opening "
        f"that was trained on in this very context.{skipped}"
    )
