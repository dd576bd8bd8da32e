"""What the check confirms, and how it chooses its placebos."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import cm6
from cm6.blame.check import Check, is_confirmed
from cm6.config.settings import BatchSettings
from cm6.data.opening import open_curriculum
from cm6.data.plan import Plan
from tests.api.tasks import some_arrays
from tests.mix.parts import by_passes, mixed


@pytest.mark.parametrize("count", [3, 4, 9, 50])
def test_a_list_needs_the_sign_a_fifth_of_the_size_and_to_lie_beyond_students_bound(count):
    placebos = np.random.default_rng(count).normal(0.1, 1, count).tolist()
    reach = stats.t.ppf(0.975, count - 1) * np.std(placebos, ddof=1) * (1 + 1 / count) ** 0.5
    for sign in (1, -1):
        bound = np.mean(placebos) + sign * reach
        assert [is_confirmed(bound, bound * share, placebos) for share in (0.999, 1.001, -9)] == [False, True, False]
        assert [is_confirmed(bound * times, 2 * bound, placebos) for times in (9.9, 10.1)] == [True, False]
        assert not is_confirmed(bound, 2 * bound, [*placebos, np.nan])


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """Of 400 states, the first 3 are shown five times and the others twice."""
    folder = tmp_path_factory.mktemp("check")
    for name, count in (("a", 3), ("b", 397)):
        cm6.prepare_arrays(some_arrays(count, count), folder / name)
    curriculum = open_curriculum(mixed(folder / "mix", by_passes({folder / "a": 5, folder / "b": 2})))
    return Check(curriculum, Plan(len(curriculum.schedule), BatchSettings(lanes=1, micro_batch=8)), 1, 4, None)


def test_true_forecasts_pass_and_shuffled_ones_hardly_ever_do(check):
    rng = np.random.default_rng(0)
    effects = rng.normal(size=400)

    def passes(forecasts):
        return check.report(forecasts[None], lambda ids, _: np.array([effects[ids].sum() + rng.normal()]))["passed"]

    assert sum(passes(effects) for _ in range(20)) >= 17
    assert sum(passes(rng.permutation(effects)) for _ in range(200)) <= 14


@pytest.mark.parametrize("top", [None, 2, 60, 999])
def test_placebos_are_as_many_other_states_even_if_none_is_shown_as_often(check, top):
    forecasts = np.append([9, 9, 9], np.random.default_rng(0).normal(size=397))
    report = replace(check, top=top).report(forecasts[None], lambda ids, _: np.zeros(1))
    listed, size = report["helpful"]["states"] + report["harmful"]["states"], min(top or 4, 100)
    assert (len(set(listed)), listed[:2]) == (2 * size, [0, 1])
    assert [len(set(ids) - set(listed)) for ids in report["sets"]] == [size] * 4
    assert len(set().union(*report["sets"])) >= min(4 * size, 200)
    assert (2 in report["sets"][0]) == (top == 2)
