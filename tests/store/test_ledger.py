"""The ledger follows what was fed to the model, so a feed that strays from the schedule can't be saved."""

from dataclasses import replace

import numpy as np
import pytest

from cm6.data.opening import open_curriculum
from cm6.errors import RunFailure
from cm6.feed import prefetch
from cm6.store.ledger import Ledger


def feed_instead(monkeypatch, substitutes):
    gather = prefetch.gather
    substitute = np.vectorize(lambda index: substitutes.get(index, index))
    monkeypatch.setattr(prefetch, "gather", lambda curriculum, indexes: gather(curriculum, substitute(indexes)))


@pytest.mark.parametrize(
    ("substitutes", "message"),
    [
        ({100: 359}, "disagrees with the schedule after 160 samples: sample"),
        ({100: 101, 101: 100}, "after 160 samples: order_hash differs"),
        ({100: 140, 140: 100}, "after 160 samples: order_hash differs"),
    ],
    ids=["a wrong id", "two swapped in a lane", "two swapped between steps"],
)
def test_a_feed_that_strays_stops_the_run_before_its_next_checkpoint(run, monkeypatch, substitutes, message):
    feed_instead(monkeypatch, substitutes)
    with pytest.raises(RunFailure, match=message):
        run.train()
    assert (run.state[0], run.checkpoint_steps()) == ("failed", [0, 5])


def test_a_wrong_tie_is_caught(run, monkeypatch):
    gather = prefetch.gather

    def first_ties_only(curriculum, indexes):
        schedule = curriculum.schedule.copy()
        schedule["tie"] = 0
        return gather(replace(curriculum, schedule=schedule), indexes)

    monkeypatch.setattr(prefetch, "gather", first_ties_only)
    with pytest.raises(RunFailure, match="the order or a tied target was wrong"):
        run.train()


def test_no_state_passes_three_showings(data):
    ledger = Ledger(open_curriculum(data))
    ledger.record(np.array([7, 7, 7]), np.zeros(3))
    assert (ledger.totals()["unique_states_seen"], ledger.totals()["decision_exposures"]) == (1, 3)
    with pytest.raises(RunFailure, match="sample 7 was trained on more than 3 times"):
        ledger.record(np.array([7]), np.zeros(1))


def test_a_whole_run_has_seen_what_the_schedule_holds(reference, data):
    curriculum = open_curriculum(data)
    cells = np.array(
        [f"{s}/{p}/{k}" for s, p, k in zip(curriculum.source, curriculum.phase, curriculum.kind, strict=True)]
    )
    shown = cells[curriculum.schedule["record"]]
    for name, cell in reference.report["breakdown"].items():
        assert (cell["unique_states"], cell["decision_exposures"]) == ((cells == name).sum(), (shown == name).sum())
    assert set(cells) <= set(reference.report["breakdown"])
