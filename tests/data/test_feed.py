import random
from dataclasses import replace

import numpy as np
import pytest

from cm6.config.settings import TrainSettings
from cm6.data.gather import gather
from cm6.data.opening import open_curriculum
from cm6.data.plan import EMPTY, Plan
from cm6.errors import RunFailure


@pytest.mark.parametrize("seed", range(60))
def test_steps_take_each_entry_once_and_deal_it_to_the_right_lane(seed):
    rng = random.Random(seed)
    entries, lanes, size = rng.randint(1, 200), rng.choice([1, 2, 4, 8]), rng.randint(1, 6)
    split, tail = rng.choice(["contiguous", "strided"]), rng.choice(["keep", "drop"])
    plan = Plan(entries, TrainSettings(lanes=lanes, micro_batch=size, split=split, tail=tail))
    left = list(range(entries))
    for step in range(1, plan.steps + 1):
        taken, left = left[: lanes * size], left[lanes * size :]
        for lane, row in enumerate(plan.entries(step)):
            expected = taken[lane::lanes] if split == "strided" else taken[lane * size : (lane + 1) * size]
            assert row.tolist() == expected + [EMPTY] * (size - len(expected))
            steps, places = plan.locate(row[row != EMPTY])
            assert set(zip(steps, places, strict=True)) <= {(step, lane)}
        assert plan.cursor(step) == entries - len(left)
    assert len(left) == (entries % (lanes * size) if tail == "drop" else 0)


@pytest.mark.parametrize("seed", range(40))
def test_steps_that_end_with_a_pass_or_are_listed_take_each_entry_once(seed):
    rng = random.Random(seed)
    replicas, size, of_a_pass = rng.randint(1, 3), rng.randint(1, 6), rng.randint(1, 30)
    settings = TrainSettings(lanes=replicas * rng.randint(1, 3), micro_batch=size)
    if seed % 2:
        batches = np.array([[0] + [rng.randint(1, 9) for _ in range(replicas)] for _ in range(rng.randint(1, 9))])
        plan, sizes = Plan(batches.sum(), settings, listed=batches), batches.sum(1).tolist()
    else:
        total, full = rng.randint(1, 99), settings.lanes * size
        passes = np.split(np.arange(total), range(of_a_pass, total, of_a_pass))
        plan = Plan(total, settings, of_a_pass, passes_end_steps=True)
        sizes = [len(one[start : start + full]) for one in passes for start in range(0, len(one), full)]
    entries = plan.entries(range(1, plan.steps + 1))
    taken = entries != EMPTY
    assert (taken.sum((1, 2)).tolist(), entries[taken].tolist()) == (sizes, list(range(sum(sizes))))
    np.testing.assert_array_equal(plan.locate(entries[taken]), np.array(taken.nonzero()[:2]) + np.c_[[1, 0]])
    if seed % 2:
        by_lane = taken.sum(2).reshape(plan.steps, replicas, -1)
        assert (by_lane.sum(2).tolist(), np.ptp(by_lane, axis=2).max() <= 1) == (batches[:, 1:].tolist(), True)


def test_a_tie_goes_into_the_targets_and_the_teacher_forcing_slots_together(data):
    curriculum = open_curriculum(data)
    found = gather(curriculum, np.arange(len(curriculum.schedule)))
    rows = found.rows
    for (state, _, tie), x, y in zip(curriculum.schedule.tolist(), rows["x"].tolist(), rows["y"].tolist(), strict=True):
        assert y == curriculum.ties[int(curriculum.offsets[state]) + tie].tolist()
        assert x == curriculum.x[state, :120].tolist() + y[:2]
    assert (rows["y"] != curriculum.y[found.ids]).any()


@pytest.mark.parametrize(
    ("field", "value", "what"), [("record", 300, "sample id"), ("record", 2**63, "sample id"), ("tie", 1, "tie")]
)
def test_an_entry_out_of_range_is_refused(data, field, value, what):
    curriculum = open_curriculum(data)
    schedule = curriculum.schedule.copy()
    schedule[field][3] = value
    with pytest.raises(RunFailure, match=f"Place 3 in the schedule has a {what} out of range"):
        gather(replace(curriculum, schedule=schedule), np.arange(8))


def test_a_target_out_of_range_is_refused(data):
    curriculum = open_curriculum(data)
    with pytest.raises(RunFailure, match="Place 0 in the schedule has a target out of range"):
        gather(replace(curriculum, ties=curriculum.ties + 64), np.arange(8))
