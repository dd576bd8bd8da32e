"""A mix's schedule, and the audit of it."""

import json
import shutil
from fractions import Fraction

import numpy as np
import pytest

from cm6.audit import checking as files
from cm6.data import passes as order
from cm6.data.opening import open_curriculum
from tests.harness import Tamper
from tests.mix.parts import by_passes, by_shares, mixed, part, schedule

SIZES = 1, 7, 30, 64, 101


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The last shows its states twice in its own schedule."""
    folder = tmp_path_factory.mktemp("parts")
    return [part(folder / f"part{size}", size, size, passes=1 + (size == 101)) for size in SIZES]


def random_stage(rng, parts):
    chosen = [parts[index] for index in rng.permutation(len(parts))[: rng.integers(1, len(parts) + 1)]]
    if rng.random() < 0.5:
        return by_passes({folder: int(rng.integers(10, 40)) / 10 for folder in chosen})
    weights = rng.integers(1, 9, len(chosen))
    return by_shares(
        int(rng.integers(1, 80)), {at: f"{w}/{weights.sum()}" for at, w in zip(chosen, weights, strict=True)}
    )


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_holds_its_shares_and_showings_and_a_new_stage_moves_no_entry(parts, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    stages = [random_stage(rng, parts) for _ in range(3)]
    shorter = schedule(mixed(tmp_path / "shorter", *stages[:2], seed=seed))
    monkeypatch.setattr(order, "_CHUNK", 13)  # Nor does the size of a chunk show.
    monkeypatch.setattr(files, "_CHUNK", 17)
    entries = schedule(mixed(tmp_path / "mix", *stages, seed=seed))
    assert entries[: len(shorter)].tobytes() == shorter.tobytes()

    named = list(dict.fromkeys(folder for stage in stages for folder in stage["parts"]))
    owns = [schedule(tmp_path / folder)["record"].astype(int) for folder in named]
    starts = np.cumsum([0, *(own.max() + 1 for own in owns)])
    ids = entries["record"].astype(int)
    which, first = np.digitize(ids, starts[1:]), 0
    for stage in stages:
        asked = [stage["parts"].get(folder, {}) for folder in named]
        if "entries" in stage:
            wanted = [Fraction(one.get("share", 0)) * stage["entries"] for one in asked]
        else:
            wanted = [round(one.get("passes", 0) * 10) * len(own) / 10 for one, own in zip(asked, owns, strict=True)]
        length = stage.get("entries") or sum(map(round, wanted))
        for index, count in enumerate(wanted):
            so_far = np.cumsum([0, *(which[first : first + length] == index)])
            assert abs(so_far[-1] - count) < 1
            assert np.ptp(so_far - so_far[-1] * np.arange(length + 1) / length) <= len(stage["parts"])
        first += length
    assert first == len(entries)

    for index, own in enumerate(owns):
        stream = ids[which == index] - starts[index]
        assert (stream[: len(own)] == own[: len(stream)]).all()
        passes = [stream[at : at + len(own)] for at in range(0, len(stream) - len(own) + 1, len(own))]
        assert all(sorted(one) == sorted(own) for one in passes)
        assert len(own) < 30 or len({one.tobytes() for one in passes}) == len(passes)
    assert entries["ordinal"].tolist() == [np.count_nonzero(ids[:at] == state) for at, state in enumerate(ids)]


def test_a_further_pass_is_keyed_by_the_seed_and_not_by_the_parts_name_or_company(parts, tmp_path):
    def stream(name, folder, others, seed):
        ids = schedule(mixed(tmp_path / name, by_passes({folder: 3} | others), seed=seed))["record"]
        return ids[ids < 64].tolist()

    alone = stream("alone", parts[3], {}, 1)
    assert stream("copy", shutil.copytree(parts[3], tmp_path / "renamed"), {parts[2]: 2}, 1) == alone
    other = stream("other", parts[3], {}, 2)
    assert other[:64] == alone[:64]
    assert other[64:] != alone[64:]


def test_passes_on_prepare_arrays_is_a_mix_of_one_part(parts, tmp_path):
    direct = part(tmp_path / "direct", 64, 64, passes=2.5)
    assert (schedule(mixed(tmp_path / "mix", by_passes({parts[3]: 2.5}), seed=64)) == schedule(direct)).all()


def test_ties_keep_rotating_through_further_passes(data, tmp_path):
    entries, own = schedule(mixed(tmp_path / "mix", by_passes({data: 3}))), open_curriculum(data)
    counts = own.tie_counts(np.arange(own.states))
    assert counts.max() > 1
    for state in np.flatnonzero(counts > 1):
        ties = entries["tie"][entries["record"] == state].astype(int)
        assert len(ties) == 9
        assert (np.diff(ties) % counts[state] == 1).all()


def swap(entries, first, second):
    entries[[first, second]] = entries[[second, first]]


def bunch(entries):
    entries[:] = entries[np.argsort(entries["record"] >= 300, kind="stable")]


def repeat(entries):
    last = np.flatnonzero(entries["record"] >= 300)[-2:]
    entries[last[0]] = entries[last[1]]


def retie(entries):
    entries["tie"][np.flatnonzero(entries["tie"])[-1]] = 0


BREAKS = {
    "own schedule": lambda entries: swap(entries, *np.flatnonzero(entries["record"] < 300)[:2]),
    "share in every stretch": bunch,
    "its sample came earlier": repeat,
    "next tie": retie,
    "another epoch": lambda entries: entries["ordinal"].__setitem__(-1, 200),
    "names no sample": lambda entries: entries["record"].__setitem__(5, 600),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_the_audit_catches_a_schedule_that_was_broken_and_sealed_again(cm6, data, own_data, tmp_path, fault):
    mix = Tamper(mixed(tmp_path / "mix", by_passes({data: 2, own_data: 2})))
    BREAKS[fault](mix.schedule)
    mix.reseal()
    assert fault in cm6("audit", mix.folder, status=1)
    assert json.loads((mix.folder / "manifest.json").read_text())["readiness"] != "independently_reviewed_ready"


def test_the_audit_of_a_mix_looks_into_its_parts(cm6, own_data, tmp_path):
    mix = mixed(tmp_path / "mix", by_passes({own_data: 2}))
    assert cm6("audit", mix, "--json")["status"] == "PASS"
    Tamper(own_data).y[3, 0] += 1
    assert "y.npy" in cm6("audit", mix, status=1)
