"""Each check is shown a curriculum with one planted fault, under hashes that match it."""

import re
import shutil

import numpy as np
import pytest

from cm6.data.gate import open_verified
from cm6.errors import UserError
from tests.harness import Tamper, contents, flip_bit


class ChessTamper(Tamper):
    def __init__(self, folder):
        super().__init__(folder)
        self.ordinary, self.theory = np.flatnonzero(self.kind == 0), np.flatnonzero(self.kind)
        self.window = np.flatnonzero(self.kind[self.schedule["record"]])


def put(array, where, value):
    array[where] = value


def move_to_own_square(c):
    state = c.ordinary[0]
    c.y[state, 1] = c.x[state, 121] = c.ties[c.offsets[state], 1] = c.y[state, 0]


def repeat_a_context(c):
    first, second = c.ordinary[c.source[c.ordinary] == 0][:2]
    c.x[second, :120] = c.x[first, :120]


def leak_into_validation(c):
    c.val_x[0], c.val_y[0], c.val_source[0] = c.x[5], c.y[5], c.source[5]


def crowd_the_showings(c):
    last_of_first, first_of_first = c.window[len(c.theory) - 1], c.window[0]
    put(c.schedule, [last_of_first, first_of_first], c.schedule[[first_of_first, last_of_first]])


FAULTS = {
    "arrays: y.npy is int64": lambda c: np.save(c.folder / "y.npy", np.array(c.y, np.int64)),
    "labels: sample 3 has an unknown phase": lambda c: put(c.phase, 3, 3),
    "rows: sample 3 has a token out of range": lambda c: put(c.x, (3, 80), 401),
    "rows: sample 3 has a target out of range": lambda c: put(c.y, (3, 2), 69),
    "rows: sample 3: x[120:122] is not y[0:2]": lambda c: put(c.x, (3, 120), c.y[3, 0] ^ 1),
    "ties: sample 0 does not have 1 to 65,535 ties": lambda c: put(c.offsets, 1, 0),
    "has several targets": lambda c: put(c.kind, np.flatnonzero(np.diff(c.offsets) > 1)[0], 0),
    "ties: the y of sample 0 is not among its ties": lambda c: put(c.ties, (0, 2), 65),
    "balance: the sources have": lambda c: put(c.source, c.ordinary[0], 1 - c.source[c.ordinary[0]]),
    "showings: place 4 in the schedule names a sample that doesn't exist": lambda c: put(c.schedule["record"], 4, 300),
    "is scheduled too few times": lambda c: put(c.schedule, 4, c.schedule[2]),
    "has the wrong tie": lambda c: put(c.schedule["tie"], c.window[0], c.schedule["tie"][c.window[0]] + 1),
    "place 0 in the schedule breaks the sources' alternation": lambda c: put(c.schedule, [0, 1], c.schedule[[1, 0]]),
    "spacing: repeats of sample": crowd_the_showings,
    "totals: the manifest's input_slots is 1,": lambda c: c.manifest.update(input_slots=1),
    "have the same context": repeat_a_context,
    "validation sample 0 has the context of training sample 5": leak_into_validation,
    "has the illegal target": move_to_own_square,
    "is not a legal position": lambda c: put(c.x, (3, slice(0, 64)), 70),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_fails_the_audit_and_closes_the_gate(own_data, cm6, message):
    curriculum = ChessTamper(own_data)
    FAULTS[message](curriculum)
    curriculum.reseal()
    last = cm6("audit", own_data, "--json", status=1)["checks"][-1]
    assert message in f"{last['name']}: {last['detail']}"
    with pytest.raises(UserError, match="is not ready"):
        open_verified(own_data)


def test_entries_that_cluster_by_game_get_a_warning_and_still_pass(trained, tmp_path, cm6):
    curriculum = Tamper(shutil.copytree(trained().data, tmp_path / "data"))
    assert "WARNING" not in cm6("audit", curriculum.folder)
    curriculum.origin["game"][curriculum.schedule["record"]] = np.arange(len(curriculum.schedule)) // 5
    curriculum.reseal()
    assert re.search(r"mixing +WARNING +consecutive entries cluster.* games", cm6("audit", curriculum.folder))


def test_a_mended_curriculum_gets_the_very_same_stamp(own_data, data, cm6):
    flip_bit(own_data / "x.npy")
    assert "the sha256 of x.npy differs" in cm6("audit", own_data, status=1)
    flip_bit(own_data / "x.npy")
    assert "PASS" in cm6("audit", own_data, "--full")
    assert contents(own_data) == contents(data)
    manifest = open_verified(own_data).manifest
    assert (manifest.readiness, manifest.reviewer) == (
        "independently_reviewed_ready",
        "the cm6 audit program; no person",
    )
