import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

from cm6.chess import schedule
from cm6.chess.schedule import Labels, Order, paired_entries, summary
from cm6.data.manifest import ENTRY, RowFormat
from cm6.data.writer import seal
from cm6.errors import UserError

VECTORS = json.loads((Path(__file__).parent.parent / "vectors/schedule.json").read_text())


def build(folder, source, kind, tie_counts, seed, **order):
    offsets = np.concatenate([[0], np.cumsum(tie_counts)]).astype(np.uint64)
    labels, order = Labels(np.array(source, np.uint8), np.array(kind, np.uint8), offsets), Order(seed, **order)
    rows, report = RowFormat(layout="rows", vocabulary=64), {"states": len(kind), "validation_states": 0}
    folder.mkdir(exist_ok=True)
    seal(folder, rows, paired_entries(labels, order), report, origin_files=[], **summary(labels, order))
    return np.fromfile(folder / "schedule.bin", ENTRY), json.loads((folder / "manifest.json").read_text())


def labels(case):
    if "rule" not in case:
        return case["source"], case["kind"], case["tie_counts"]
    i = np.arange(case["states"])
    kind = np.where(i % 10 >= 8, 1 + i % 2, 0)
    return i % 2, kind, np.where(kind > 0, 1 + i % 7, 1)


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_schedules_equal_the_reference(case, tmp_path):
    entries, manifest = build(tmp_path, *labels(case), case["seed"])
    assert hashlib.sha256(entries.tobytes()).hexdigest() == case["sha256"]
    assert {name: manifest[name] for name in case["summary"]} == case["summary"]
    if "entries" in case:
        assert [list(entry) for entry in entries.tolist()] == case["entries"]


@pytest.mark.parametrize("seed", range(40))
def test_any_labels_give_the_right_showings_whatever_the_chunk_size(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    states = [(0, 0, 1), (1, 0, 1)] * rng.randrange(30)
    states += [(rng.randrange(2), rng.randint(1, 2), rng.choice([1, 2, 3, 65535])) for _ in range(rng.randrange(1, 9))]
    rng.shuffle(states)
    source, kind, tie_counts = zip(*states, strict=True)
    seed = rng.randrange(2**63)
    order = {"theory_layout": rng.choice(["windows", "spread"]), "shuffle": rng.choice(["affine", "full"])}
    entries, _ = build(tmp_path / "whole", source, kind, tie_counts, seed, **order)
    assert sorted(entries.tolist()) == [
        (state, showing, (state + seed + showing) % tie_counts[state])
        for state in range(len(states))
        for showing in range(3 if kind[state] else 1)
    ]
    monkeypatch.setattr(schedule, "_CHUNK", rng.randint(1, 4))
    assert build(tmp_path / "chunks", source, kind, tie_counts, seed, **order)[0].tolist() == entries.tolist()


def test_spreading_keeps_both_orders_and_gives_every_stretch_its_share_of_theory(tmp_path):
    source, kind, tie_counts = labels({"rule": "", "states": 3010})
    windows, spread = (
        build(tmp_path / name, source, kind, tie_counts, 5, theory_layout=name)[0] for name in ("windows", "spread")
    )
    in_windows, in_spread = (kind[entries["record"]] > 0 for entries in (windows, spread))
    assert windows[in_windows].tolist() == spread[in_spread].tolist()
    assert windows[~in_windows].tolist() == spread[~in_spread].tolist()
    in_each_stretch = np.convolve(in_spread, np.ones(70), "valid")
    assert 29 <= in_each_stretch.min() <= in_each_stretch.max() <= 31


def test_a_full_shuffle_has_no_fixed_stride(tmp_path):
    def strides(shuffle):
        entries, _ = build(tmp_path / shuffle, [0, 1] * 1000, [0] * 2000, [1] * 2000, 5, shuffle=shuffle)
        return len(set(np.diff(entries["record"][::2].astype(int)) % 2000))

    assert strides("affine") == 1
    assert 580 < strides("full") < 680  # 1,000 random draws from 1,000 values give 632.


def test_a_schedule_never_overwrites_a_file(tmp_path):
    (tmp_path / "schedule.bin").write_bytes(b"mine")
    with pytest.raises(FileExistsError):
        build(tmp_path, [0, 1], [0, 0], [1, 1], 0)
    assert (tmp_path / "schedule.bin").read_bytes() == b"mine"


def test_unequal_sources_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"2 and 1 ordinary \(not theory\) positions"):
        build(tmp_path, [0, 0, 1], [0, 0, 0], [1, 1, 1], 0)
