"""`cm6 trace --fen` and `--games`: the states that have a position, and how much of a test set a run has trained on."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cm6.chess import context
from cm6.chess.context import CONTEXT_SLOTS, EXACT, PHASES, POSITION_SLOTS, position_hashes
from cm6.chess.decisions import Decisions, chess_leaves
from cm6.chess.prepare.selection import SeenGames, identified
from cm6.chess.readers.batches import GameBatch, find_games, game_batches
from cm6.chess.readers.encoder import encode, encode_next
from cm6.chess.readers.games import Unusable, read_fen
from cm6.chess.readers.lines import Line
from cm6.chess.readers.tally import Tally, unread_lines
from cm6.chess.recognition import games_of, known_among, marked, marks, trained_marks
from cm6.data.curriculum import entries_of
from cm6.data.gather import gather
from cm6.errors import UserError
from cm6.hashing import among, hash_slots, mix
from cm6.parallel import worker_processes
from cm6.reading import Inputs
from cm6.report.trace import Found
from cm6.store.record import Record
from cm6.tables import table
from cm6.types import Array

_MATCHES = {"position": "the position", "move": "with this move", "context": "in exactly this context"}
_MOVE = np.dtype([*((name, "u8") for name in _MATCHES), ("phase", "u1")])
_CHUNK = 1 << 18


def trace_position(record: Record, fen: str) -> Found:
    """Every state with this board, turn, castling and en passant, whatever its history, players and counters."""
    leaves = chess_leaves(record.curriculum, "--fen")
    if len(fen.split()) < 3:
        raise UserError("--fen needs the side to move and the castling rights too. Put the whole FEN in quotes.")
    try:
        x = encode_next([Line(read_fen(" ".join(fen.split()[:4])))]).x
    except Unusable as error:
        raise UserError(f"--fen: {error}. Give a position of standard chess.") from error
    found = []
    for first, leaf in leaves:
        ids = np.flatnonzero(leaf.may_have(position_hashes(x)))
        found.append(first + ids[(leaf.inputs(ids)[:, POSITION_SLOTS] == x[:, POSITION_SLOTS]).all(axis=1)])
    return Found(np.concatenate(found), nothing="The curriculum doesn't have this position.")


def trace_games(record: Record, games: Sequence[Path], encoding: str = "utf-8") -> Found:
    """It finds all the states of these games, whether the schedule shows them or not.

    A copy of a game counts once. But its clocks may differ, so the states of every copy are found.
    """
    curriculum, leaves = replace(record.curriculum, withheld=None), chess_leaves(record.curriculum, "--games")
    tally, moves, plies, new = _read_games(games, encoding)
    alike = [leaf.may_have(moves["position"]) for _, leaf in leaves]
    fed = []
    for entries in entries_of(curriculum, np.concatenate(alike)):
        shown = gather(curriculum, record.exposed(entries)).rows
        fed.append(_hashed(shown["x"], shown["y"]))
    trained = {name: among(moves[name], np.concatenate(fed)[name]) for name in _MATCHES}

    def counts(rows: Array) -> dict[str, int]:
        return {"plies": int(rows.sum())} | {f"{name}_trained": int(trained[name][rows].sum()) for name in _MATCHES}

    report = counts(new) | {
        "committed_step": record.step,
        "games_read": tally.games["read"],
        "games_used": tally.used,
        "games_trained": len(known_among(plies[new], trained_marks(record))),
        **tally.losses(),
        "by_phase": {name: counts(new & (moves["phase"] == value)) for value, name in enumerate(PHASES)},
    }
    states = [first + _states_of(leaf, own, moves, plies) for (first, leaf), own in zip(leaves, alike, strict=True)]
    return Found(np.concatenate(states), report, _render_overlap(report), listed=False)


def _states_of(leaf: Decisions, alike: Array, moves: Array, plies: Array) -> Array:
    """Those that came from these games, and those that another game gave in their place.

    `alike` flags the states that may have one of their positions.
    """
    game, their_marks = games_of(leaf)
    telling = plies[plies["telling"]]
    found = among(their_marks, np.concatenate([telling["bare"], telling["with_players"]]))[game]
    contexts, bare, ids = np.sort(moves["context"]), np.sort(plies["bare"]), np.flatnonzero(alike & ~found)
    for some in np.split(ids, range(_CHUNK, len(ids), _CHUNK)):
        rows = leaf.rows(some, np.zeros(len(some), np.uint16))
        is_a_move = among(_hashed(rows["x"], rows["y"])["context"], contexts, is_sorted=True)
        is_reached = among(marks(rows["x"], leaf.origin["ply"][some], False), bare, is_sorted=True)
        found[some] = is_a_move | (is_reached & (leaf.kind[some] == EXACT))
    return np.flatnonzero(found)


def _read_games(paths: Sequence[Path], encoding: str) -> tuple[Tally, Array, Array, Array]:
    """For each ply: its hashes, its marks, and whether it is of the first copy of its game."""
    files = find_games(paths, inputs := Inputs())
    tally, parts = Tally(passed_over=inputs.passed_over), []
    with worker_processes() as workers, closing(SeenGames()) as seen:
        jobs = (partial(_read, games) for games in game_batches(files, encoding=encoding))
        for counted, games, line, moves, plies in workers.run(jobs):
            tally.add(counted)
            parts.append((moves, plies, seen.add(*games, tally)[line]))
    moves, plies, new = map(np.concatenate, zip(*parts, strict=True))
    if len(moves) == 0:
        raise UserError(tally.explain_none_used())
    return tally, moves, plies, new


def _read(games: GameBatch) -> tuple[Tally, tuple[Array, list[str]], Array, Array, Array]:
    replayed = games.replay()
    rows = encode(replayed.lines)
    moves = _hashed(rows.x, rows.y)
    moves["phase"] = rows.phase
    plies = marked(rows.x, replayed.lines, replayed.ids)
    return replayed.tally, identified(replayed), replayed.lines.line, moves, plies


def _hashed(x: Array, y: Array) -> Array:
    """The source is left out of a context, since a test set doesn't say which it would be."""
    moves = np.zeros(len(x), _MOVE)
    moves["position"] = position_hashes(x)
    moves["move"] = mix(moves["position"], hash_slots(y))
    moves["context"] = mix(moves["move"], hash_slots(np.delete(x[:, :CONTEXT_SLOTS], context.SOURCE.slot, axis=1)))
    return moves


def _render_overlap(report: dict[str, Any]) -> str:
    def share(part: dict[str, int], match: str) -> str:
        return f"{part[f'{match}_trained']:,} ({part[f'{match}_trained'] / part['plies']:.1%})"

    parts = {name: part for name, part in ({"all": report} | report["by_phase"]).items() if part["plies"]}
    rows = [(name, part["plies"], *(share(part, match) for match in _MATCHES)) for name, part in parts.items()]
    skipped = "".join(f"\n{count:,} game(s) skipped: {reason}." for reason, count in sorted(report["skipped"].items()))
    skipped += "".join(f"\n{line}" for line in unread_lines(report))
    header = f"Trained on by step {report['committed_step']:,}", "plies", *_MATCHES.values()
    return (
        f"{table(rows, header)}\n\n"
        f"{report['games_trained']:,} of the {report['games_used']:,} usable games were in training.{skipped}"
    )
