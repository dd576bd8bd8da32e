import itertools

import chess
import pytest
import torch

from cm6.chess import context
from cm6.chess.model import features
from cm6.config.settings import model_class
from cm6.data.manifest import RowFormat
from cm6.data.opening import open_curriculum
from cm6.errors import UserError
from cm6.model.building import build_task
from tests.chess.readers.play import random_line, rows_of
from tests.harness import DEVICES, logits

ROWS = RowFormat(layout=context.LAYOUT, vocabulary=context.VOCABULARY)


def model(seed=0, kind="board", **settings):
    net = build_task(model_class(kind)(kind=kind, width=32, layers=2, **settings), ROWS, seed).eval()
    if "lookahead" in settings:
        net.lookahead.out.weight.data.fill_(1)  # It begins with no say.
    return net


@pytest.fixture
def x(data):
    return torch.tensor(open_curriculum(data).x[:32].astype(int))


@pytest.mark.parametrize(("kind", "attention"), list(itertools.product(["board", "causal"], ["matmul", "sdpa"])))
@pytest.mark.parametrize("slot", [120, 121])
def test_a_teacher_forcing_slot_changes_the_next_prediction_and_no_earlier_one(x, kind, attention, slot):
    net, first_informed = model(kind=kind, attention=attention), slot - 119
    before = logits(net, x := x[:4])
    for shift in range(1, 64):
        changed = x.clone()
        changed[:, slot] = (x[:, slot] + shift) % 64
        after = logits(net, changed)
        assert torch.equal(after[:, :first_informed], before[:, :first_informed])
        assert (after[:, first_informed] != before[:, first_informed]).any(1).all()


def test_the_hints_and_the_lookahead_know_nothing_of_the_move_that_was_played(x):
    net, other = model(tactics=True, lookahead=8), torch.cat([x[:, :120], (x[:, 120:] + 1) % 64], 1)
    assert torch.equal(logits(net, other)[:, 0], logits(net, x)[:, 0])
    torch.testing.assert_close(net.judge(x[:, :120])[0](x[:, None, 120:])[:, 0], logits(net, x))


def test_the_lookahead_corrects_the_best_scores_and_no_others(x):
    scores, look = torch.randn(len(x), 64, 64, generator=torch.Generator().manual_seed(0)), model(lookahead=8).lookahead
    changed = look(scores, torch.ones(len(x), 64, 32), features.piece_flags(x), features.game_features(x)) != scores
    assert torch.equal(changed, scores >= scores.flatten(1).sort().values[:, -8, None, None])


@pytest.mark.parametrize("kind", ["board", "causal"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", [4, 8])
def test_all_attention_kernels_compute_the_same_and_auto_fuses_where_torch_can(x, kind, device, heads):
    nets = (model(kind=kind, attention=name, heads=heads).to(device) for name in ("matmul", "sdpa", "auto"))
    plain, fused, auto = (logits(net, x.to(device)) for net in nets)
    torch.testing.assert_close(fused, plain)
    assert not torch.equal(fused, plain) or heads == 8
    assert torch.equal(auto, fused if (heads == 4 if device == "cuda" else kind == "causal") else plain)


def test_first_weights_depend_on_the_seed_alone_and_draw_nothing():
    first = model().state_dict()
    torch.rand(1)
    state = torch.get_rng_state()
    torch.testing.assert_close(model().state_dict(), first, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(model(seed=1).squares, first["squares"])


@pytest.mark.parametrize("seed", range(10))
def test_the_board_model_sees_a_mirrored_game_alike(seed):
    moves = random_line(seed).board.move_stack
    flipped = [chess.Move(move.from_square ^ 56, move.to_square ^ 56, move.promotion) for move in moves]
    games = (chess.Board(), moves), (chess.Board().mirror(), flipped)
    one, other = (torch.tensor(rows_of(board, line).x.astype(int)) for board, line in games)
    assert torch.equal(features.piece_flags(one), features.piece_flags(other))
    assert torch.equal(features.square_marks(one), features.square_marks(other))
    net = model()
    net.game_in.weight.data[:, :2] = 0  # Only these two features tell the colours apart.
    torch.testing.assert_close(logits(net, one)[:, :2, torch.arange(64) ^ 56], logits(net, other)[:, :2, :64])


def test_the_board_model_refuses_rows_of_another_layout():
    with pytest.raises(UserError, match="kind=causal"):
        build_task(model_class("board")(), RowFormat(layout="rows", vocabulary=500), 0)


@pytest.mark.parametrize(("kind", "attention"), list(itertools.product(["board", "causal"], ["matmul", "sdpa"])))
def test_asking_about_many_moves_at_once_equals_a_row_for_each(x, kind, attention):
    net = model(kind=kind, attention=attention)
    squares = torch.randint(64, (len(x), 7, 2), generator=torch.Generator().manual_seed(0))
    one_by_one = [logits(net, torch.cat([x[:, :120], pair], 1)) for pair in squares.unbind(1)]
    torch.testing.assert_close(net.judge(x[:, :120])[0](squares), torch.stack(one_by_one, 1))


@pytest.mark.parametrize("settings", [{"tactics": True, "lookahead": 8, "loops": 2}, {"kind": "causal"}])
def test_no_row_acts_on_another_as_the_built_in_models_say(x, settings):
    net, others = model(**settings).train(), torch.cat([x[:8], x[16:24]])
    assert net.rows_interact is False
    assert torch.equal(logits(net, x[:16])[:8], logits(net, others)[:8])
