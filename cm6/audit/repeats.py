"""The checks of a mix and of later passes. They never work out the order, and only test what that must be like."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cm6.audit.checking import Fault, NamedCheck, chunks, first_pass, forbid, load_schedule, require_totals
from cm6.data.manifest import Manifest, parts_of
from cm6.types import Array

Problems = Callable[[Path, Manifest], list[str]]


def checks(folder: Path, manifest: Manifest, problems: Problems) -> Iterator[NamedCheck]:
    """`problems` audits a part."""
    parts = list(parts_of(folder, manifest).values())

    def check_parts() -> str:
        for path, part in parts:
            if found := problems(path, part):
                raise Fault(f"{path}: {found[0]}")
            if part.rows.essentials() != manifest.rows.essentials():
                raise Fault(f"{path} has another kind of samples than the mix")
        for name in ("unique_states", "validation_states"):
            require_totals(manifest, **{name: sum(getattr(part, name) for _, part in parts)})
        if sum(map(sum, manifest.stages or ())) != len(load_schedule(folder, manifest)):
            raise Fault("the lengths of the stages don't add up to the schedule's length")
        return f"{len(parts)}, each sound"

    yield "parts", check_parts
    yield "stages", partial(_check_stages, load_schedule(folder, manifest), manifest, parts)


def check_later_passes(folder: Path, manifest: Manifest) -> str:
    schedule = load_schedule(folder, manifest)
    follower = _Follower(folder, manifest, first_pass(folder, manifest), schedule)
    if len(schedule) != round((manifest.passes or 0) * (manifest.pass_entries or 0)):
        raise Fault(
            f"the schedule's {len(schedule):,} places are not {manifest.passes:g} epochs of {manifest.pass_entries}"
        )
    for piece in chunks(len(schedule)):
        entries = np.asarray(schedule[piece])
        forbid(entries["id"] >= manifest.unique_states, "place {} in the schedule names no sample", piece.start)
        follower.follow(entries["id"].astype(np.int64), entries["showing"], entries["tie"])
    require_totals(manifest, most_showings=follower.settled())
    return f"{manifest.passes:g}, with counted showings and rotating ties"


def _check_stages(schedule: Array, manifest: Manifest, parts: list[tuple[Path, Manifest]]) -> str:
    starts = np.cumsum([0, *(part.unique_states for _, part in parts)])
    followers, first = [_Follower(*part, load_schedule(*part), schedule) for part in parts], 0
    for number, counts in enumerate(manifest.stages or (), 1):
        stage, ahead = schedule[first : first + sum(counts)], [[0, 0.0, 0.0] for _ in counts]  # taken, least, most
        for piece in chunks(len(stage)):
            entries = np.asarray(stage[piece])
            forbid(
                entries["id"] >= manifest.unique_states, "place {} in the schedule names no sample", first + piece.start
            )
            ids = entries["id"].astype(np.int64)
            which = np.digitize(ids, starts[1:]).astype(np.uint8)
            for index, (follower, lead) in enumerate(zip(followers, ahead, strict=True)):
                if not len(places := np.flatnonzero(which == index)):
                    continue
                follower.follow(ids[places] - starts[index], entries["showing"][places], entries["tie"][places])
                # How far the part is ahead of its share, just before each of its entries. Each gains it 1 - share.
                share = counts[index] / len(stage)
                before = lead[0] + np.arange(len(places)) - (piece.start + places) * share
                lead[:] = lead[0] + len(places), min(lead[1], before.min()), max(lead[2], before.max() + 1 - share)
        for (path, _), count, (taken, least, most) in zip(parts, counts, ahead, strict=True):
            if taken != count or most - least > len(parts):
                raise Fault(f"stage {number} doesn't give {path.name} its share in every stretch")
        first += len(stage)
    require_totals(manifest, most_showings=max(follower.settled() for follower in followers))
    return f"{len(manifest.stages or ())}, with even shares, whole passes, counted showings and rotating ties"


class _Follower:
    """Follows the passes over the schedule `own`, through the `whole` one."""

    def __init__(self, folder: Path, manifest: Manifest, own: Array, whole: Array) -> None:
        self._name, self._own, self._taken = folder.name, own, 0
        self.seen, self._in_a_pass = np.zeros((2, manifest.unique_states), whole.dtype["showing"])
        self._ties = _tie_counts(folder, manifest)
        self._first_tie = np.zeros(manifest.unique_states if self._ties is not None else 0, np.uint16)
        for piece in chunks(len(self._own)):
            own = self._own[piece]
            np.add.at(self._in_a_pass, ids := own["id"].astype(np.int64), self.seen.dtype.type(1))
            if self._ties is not None:
                self._first_tie[ids] = (own["tie"].astype(np.int64) - own["showing"]) % self._ties[ids]
        self._repeats = self._in_a_pass.max() > 1

    def follow(self, ids: Array, showings: Array, ties: Array) -> None:
        while len(ids):
            number, first = divmod(self._taken, len(self._own))
            count = min(len(ids), len(self._own) - first)
            self._within_a_pass(number, first, ids[:count], showings[:count].astype(np.int64), ties[:count])
            self._taken, ids, showings, ties = self._taken + count, ids[count:], showings[count:], ties[count:]

    def _within_a_pass(self, number: int, first: int, ids: Array, showings: Array, ties: Array) -> None:
        if number == 0:
            own = self._own[first : first + len(ids)]
            self._forbid((ids != own["id"]) | (ties != own["tie"]), "is not the one in its own schedule")
        else:
            rotated = 0 if self._ties is None else (self._first_tie[ids] + showings) % self._ties[ids]
            self._forbid(ties != rotated, "doesn't have the next tie")
        in_a_pass = self._in_a_pass[ids].astype(np.int64)
        self._forbid((showings < number * in_a_pass) | (showings >= (number + 1) * in_a_pass), "is in another epoch")
        # In rounds, each of which takes the first entry that is left of every state.
        left = np.arange(len(ids))
        while len(left):
            now = np.unique(ids[left], return_index=True)[1] if self._repeats else np.arange(len(left))
            if (showings[left[now]] != self.seen[ids[left[now]]]).any():
                raise Fault(
                    f"in epoch {number} of {self._name}, a `showing` is not the number of times that its sample came "
                    "earlier"
                )
            self.seen[ids[left[now]]] += 1
            left = np.delete(left, now)

    def settled(self) -> int:
        """The most showings of a state. Two entries of one state in one round would have counted once."""
        if self.seen.sum(dtype=np.int64) != self._taken:
            raise Fault(f"an epoch of {self._name} has a sample twice")
        return int(self.seen.max())

    def _forbid(self, bad: Array, what: str) -> None:
        forbid(bad, f"entry {{}} of {self._name.replace('{', '').replace('}', '')} {what}", self._taken)


def _tie_counts(folder: Path, manifest: Manifest) -> Array | None:
    """None if every state has one."""
    if manifest.parts:
        found = [_tie_counts(*part) for part in parts_of(folder, manifest).values()]
        return None if found[0] is None else np.concatenate(found)  # type: ignore[arg-type]
    if "offsets.npy" not in manifest.hashes():
        return None
    return np.diff(np.load(folder / "offsets.npy", mmap_mode="r")).astype(np.uint16)
