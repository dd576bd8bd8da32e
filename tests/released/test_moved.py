"""Programs that were written against the release's import paths still run."""

import importlib
import subprocess

import chess
import pytest
import torch

from benchmarks.job import CHECKOUT


def test_every_module_of_the_release_still_imports():
    listing = subprocess.run(
        ["git", "ls-tree", "-r", "--name-only", "fb52beb", "cm6"], cwd=CHECKOUT, capture_output=True, text=True
    )
    if listing.returncode:
        pytest.skip("needs the release's commit")
    paths = [path for path in listing.stdout.split() if path.endswith(".py") and "__main__" not in path]
    assert len(paths) > 100
    for path in paths:
        importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))


def test_the_calls_of_the_releases_manual():
    from cm6.play.player import Situation
    from cm6.prepare.rows import prepare_rows
    from cm6.readers.lines import target_of

    from cm6.errors import UserError

    assert Situation(chess.Board(), rating=1800).row().shape == (122,)
    assert target_of(chess.Move.from_uci("e2e4")) == (12, 28, 64)
    with pytest.raises(UserError, match="The array x is missing"):
        prepare_rows({}, "nowhere")


def test_a_model_is_built_and_scored_as_it_was():
    from cm6.curriculum.manifest import RowFormat
    from cm6.model.causal import CausalModel
    from cm6.model.interface import Model
    from cm6.model.scorer import Scorer, build_model

    from cm6.config.settings import ModelSettings

    settings, rows = ModelSettings(kind="causal"), RowFormat(layout="tokens", vocabulary=5, block_size=4)
    x = torch.zeros(2, 4, dtype=torch.int32)
    for model in (build_model(settings, rows, 0), CausalModel(settings, rows)):
        assert isinstance(model, Model)
        assert model(x).shape == (2, 4, 5)
        assert [tuple(part.shape) for part in Scorer(model, rows, False)(x, x)] == [(2, 4), (2,), (2, 4)]


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from cm6.run.folder import Nothing  # noqa: F401
    with pytest.raises(ImportError):
        import cm6.run.nothing  # noqa: F401
