"""A second look at the likeliest moves: each is made on bitboards, and judged by what it changes, beside the others.

A bitboard is an int64, from the mover's side. In a tensor's name, M is the moves, S the two sides with the mover's
first, P the six pieces, and W eight ways to step.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, product

import torch
from torch import Tensor, nn
from torch import bitwise_left_shift as left  # ONNX takes these, and not << and >>.
from torch import bitwise_right_shift as right
from torch.nn import functional

from cm6.chess.model.features import GAME_FEATURES

_TESTS = 5  # of a piece: attacked, by a cheaper one, with no guard, twice with under two guards, and pinned
FACTS = 2 * (6 * _TESTS + 4 + 8) + _TESTS
_CHANGES = 3  # the pieces that the mover newly attacks, newly guards, and no longer reaches

_LINES = (1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1)  # up and across. Pawns take the first.
_OPPOSITE = [3, 2, 1, 0, 5, 4, 7, 6]
_JUMPS = [(up, across) for up, across in product(range(-2, 3), repeat=2) if abs(up * across) == 2]
_LAST_RANK = -(1 << 56)
_CASTLES = (1 << 4 | 1 << 6, 1 << 7 | 1 << 5), (1 << 4 | 1 << 2, 1 << 0 | 1 << 3)  # the king's squares, and the rook's


class Lookahead(nn.Module):
    def __init__(self, width: int, moves: int) -> None:
        super().__init__()
        self.moves, self.sight = moves, Bitboards()
        self.facts_in = nn.Linear(2 * FACTS, 2 * width, bias=False)
        self.squares_in = nn.Linear((2 + _CHANGES) * width, 2 * width)
        self.position_in = nn.Linear(width + GAME_FEATURES, 2 * width, bias=False)
        self.hidden, self.rivals = nn.Linear(2 * width, 2 * width), nn.Linear(4 * width, 2 * width, bias=False)
        self.out = nn.Linear(width, 1, bias=False)
        for layer, spread in ((self.facts_in, 0.15), (self.position_in, 0.02), (self.rivals, 0.02), (self.out, 0)):
            nn.init.normal_(layer.weight, std=spread)

    def forward(self, scores_BTT: Tensor, h_BTD: Tensor, pieces_BTP: Tensor, game_BF: Tensor) -> Tensor:
        """The scores of all pairs of squares, with those of the best corrected."""
        best_BM = scores_BTT.detach().flatten(1).topk(self.moves).indices
        bits_T = self.sight.bits_T
        origin_BM, target_BM = bits_T[best_BM // 64], bits_T[best_BM % 64]
        facts_BMF, changes_BMF = self.sight(pieces_BTP, origin_BM, target_BM)
        after_BMF, sets_BMF = facts_BMF[:, 1:], torch.cat([origin_BM[..., None], target_BM[..., None], changes_BMF], 2)
        flags_BMFT = (sets_BMF[..., None] & bits_T != 0).to(h_BTD.dtype)
        tokens_BMD = (flags_BMFT.flatten(1, 2) @ h_BTD).unflatten(1, (self.moves, -1)).flatten(2)
        seen_BMD = self.facts_in(torch.cat([after_BMF - facts_BMF[:, :1], after_BMF / 4], 2))
        position_B1D = self.position_in(torch.cat([h_BTD.mean(1), game_BF], 1))[:, None]
        moves_BMD = functional.gelu(self.squares_in(tokens_BMD) + seen_BMD + position_B1D)
        # Not amax, whose gradient looks for the value again: compiled in bf16, it finds none and divides by zero.
        rivals_B1D = self.rivals(torch.cat([moves_BMD.mean(1), moves_BMD.max(1).values], 1))[:, None]
        gate_BMD, merit_BMD = (self.hidden(moves_BMD) + rivals_B1D).chunk(2, 2)
        change_BM1 = self.out(functional.silu(gate_BMD) * merit_BMD)
        return scores_BTT + (flags_BMFT[:, :, 0] * change_BM1).mT @ flags_BMFT[:, :, 1]


class Bitboards(nn.Module):
    """It has no weights."""

    bits_T: Tensor
    lines_2W: Tensor
    jumps_2W: Tensor
    constant_buffers = True

    def __init__(self) -> None:
        super().__init__()
        tables = {"bits_T": 1 << torch.arange(64), "lines_2W": _ways(_LINES), "jumps_2W": _ways(_JUMPS)}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, pieces_BTP: Tensor, origin_BM: Tensor, target_BM: Tensor) -> tuple[Tensor, Tensor]:
        """The facts of the position as it is and then after each move, and each move's changes as bitboards."""
        origin_BM, target_BM = functional.pad(origin_BM, (1, 0)), functional.pad(target_BM, (1, 0))
        men_BMSP = self.after(pieces_BTP, origin_BM, target_BM)
        attacks, twice_BMS, view_BMSW, pinned_BMS = self.attacks(men_BMSP)
        side_BMS, attacks_BMSP, king_BMS = _union(men_BMSP), torch.stack(attacks, 3), attacks[5]

        *cheaper, once_BMS = accumulate(attacks, operator.or_, initial=torch.zeros_like(side_BMS))
        cheaper[2] = cheaper[1]  # A knight is no cheaper than a bishop.
        foe_BMS, foes_BMS = once_BMS.flip(2), twice_BMS.flip(2)
        hit_BMSP = men_BMSP & foe_BMS[..., None]
        loose = (hit_BMSP & ~once_BMS[..., None], hit_BMSP & (foes_BMS & ~twice_BMS)[..., None])
        tests = hit_BMSP, hit_BMSP & torch.stack(cheaper, 3).flip(2), *loose, men_BMSP & pinned_BMS[..., None]
        tests_BMSFP = torch.stack(tests, 3)

        # From where each kind of officer could check this side's king, and not be taken.
        diagonal_BMS, straight_BMS = map(_union, view_BMSW.chunk(2, 3))
        checking = _union(_step(men_BMSP[..., 5:], self.jumps_2W)), diagonal_BMS, straight_BMS
        safe_BMS = ~side_BMS.flip(2) & (~once_BMS | king_BMS & ~twice_BMS & foes_BMS)
        checks_BMSF = torch.stack([*checking, diagonal_BMS | straight_BMS], 3) & attacks_BMSP[..., 1:5].flip(2)
        free_BMSP = attacks_BMSP & ~(side_BMS | foe_BMS)[..., None]
        counted_BMSF = torch.cat([free_BMSP, torch.stack([king_BMS & foe_BMS, king_BMS & foes_BMS], 3)], 3)
        flags_BMSF = torch.cat([tests_BMSFP.flatten(3), checks_BMSF & safe_BMS[..., None]], 3) != 0
        by_side_BMSF = torch.cat([flags_BMSF.float(), _count(counted_BMSF).float().sqrt()], 3)
        moved_BMF = _union(tests_BMSFP[:, :, 0]) & target_BM[..., None] != 0

        now_B1P, then_BMP = attacks_BMSP[:, :1, 0], attacks_BMSP[:, 1:, 0]
        (ours_BM, theirs_BM), gained_BM = side_BMS[:, 1:].unbind(2), _union(then_BMP & ~now_B1P)
        changes = gained_BM & theirs_BM, gained_BM & ours_BM, _union(now_B1P & ~then_BMP) & (ours_BM | theirs_BM)
        return torch.cat([by_side_BMSF.flatten(2), moved_BMF.float()], 2), torch.stack(changes, 2)

    def after(self, pieces_BTP: Tensor, origin_BM: Tensor, target_BM: Tensor) -> Tensor:
        """Each side's pieces. A pawn becomes a queen."""
        # By halves, since ONNX Runtime loses the last bits of a larger sum.
        halves_B2P = (pieces_BTP[..., 1:].long().unflatten(1, (2, 32)) * self.bits_T[:32, None]).sum(2)
        ours_B1P, theirs_B1P = (halves_B2P[:, :1] | left(halves_B2P[:, 1:], 32)).chunk(2, 2)
        both_BM = origin_BM | target_BM
        ours_BMP = torch.where(ours_B1P & origin_BM[..., None] != 0, ours_B1P ^ both_BM[..., None], ours_B1P)
        pawn, knight, bishop, rook, queen, king = ours_BMP.unbind(2)
        for kings_way, rooks_way in _CASTLES:
            rook = rook ^ ((both_BM == kings_way) & (king != ours_B1P[..., 5])) * rooks_way
        aside_BM = (pawn & target_BM != 0) & (origin_BM * 2**8 != target_BM) & (origin_BM * 2**16 != target_BM)
        taken_BM = torch.where(aside_BM & (_union(theirs_B1P) & target_BM == 0), right(target_BM, 8), target_BM)
        ours_BMP = torch.stack([pawn & ~_LAST_RANK, knight, bishop, rook, queen | pawn & _LAST_RANK, king], 2)
        return torch.stack([ours_BMP, theirs_B1P & ~taken_BM[..., None]], 2)

    def attacks(self, men_BMSP: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
        """By side: what each kind of piece attacks, what two pieces do, the king's view as a queen, and its shields.

        A bishop, rook or queen counts for two where another backs it up.
        """
        pawn, knight, bishop, rook, queen, king = men_BMSP[..., None].unbind(3)
        lesser_BMSW = torch.cat([bishop.expand(-1, -1, -1, 4), rook.expand(-1, -1, -1, 4)], 3)
        sliders_BMSFW = torch.stack(torch.broadcast_tensors(lesser_BMSW, queen, king), 3)
        empty_BM11 = ~_union(men_BMSP.flatten(2))[..., None, None]
        by_lesser_BMSW, by_queen_BMSW, view_BMSW = self._slide(sliders_BMSFW, empty_BM11[..., None]).unbind(3)
        along_BMSW, by_king_BMS1 = by_lesser_BMSW | by_queen_BMSW, _union(_step(king, self.lines_2W))[..., None]
        leaps = _step(pawn, self.lines_2W[:, :4].unflatten(1, (2, 2))), _step(knight, self.jumps_2W)

        once_BMS = twice_BMS = _union(self._slide(along_BMSW & (lesser_BMSW | queen), empty_BM11))
        for one_way_BMS in torch.cat([*leaps, along_BMSW, by_king_BMS1], 3).unbind(3):
            once_BMS, twice_BMS = once_BMS | one_way_BMS, twice_BMS | once_BMS & one_way_BMS
        toward_BMSW = torch.stack([along_BMSW.flip(2)[..., way] for way in _OPPOSITE], 3)
        by_kind = *leaps, *by_lesser_BMSW.chunk(2, 3), by_queen_BMSW, by_king_BMS1
        return list(map(_union, by_kind)), twice_BMS, view_BMSW, _union(view_BMSW & toward_BMSW)

    def _slide(self, boards: Tensor, empty: Tensor) -> Tensor:
        """Each way, up to and with the first piece, by Kogge and Stone's fill."""
        turns_W, lands_W = self.lines_2W
        empty = empty & lands_W
        for bits_W in (turns_W, 2 * turns_W % 64, 4 * turns_W % 64):
            boards, empty = boards | empty & _turned(boards, bits_W), empty & _turned(empty, bits_W)
        return _step(boards, self.lines_2W)


def _ways(steps: Sequence[tuple[int, int]]) -> Tensor:
    """For each, how far it turns a bitboard, and the squares on which it can land."""
    (up_W1, across_W1), squares_T = torch.tensor(steps).T[..., None], torch.arange(64)
    came_from_2WT = torch.stack([squares_T // 8 - up_W1, squares_T % 8 - across_W1])
    lands_W = (((came_from_2WT >= 0) & (came_from_2WT < 8)).all(0) * (1 << squares_T)).sum(1)
    return torch.stack([(8 * up_W1 + across_W1)[:, 0] % 64, lands_W])


def _turned(boards: Tensor, bits: Tensor) -> Tensor:
    """Rotated to the left. The mask undoes the sign that a shift to the right brings in."""
    return left(boards, bits) | right(boards, 64 - bits) & (left(torch.ones_like(bits), bits) - 1)


def _step(boards: Tensor, ways_2W: Tensor) -> Tensor:
    return _turned(boards, ways_2W[0]) & ways_2W[1]


def _union(boards: Tensor) -> Tensor:
    return reduce(operator.or_, boards.unbind(-1))


def _count(boards: Tensor) -> Tensor:
    """Of the squares in each: in pairs, fours and bytes, which a product then adds up."""
    boards = boards - (right(boards, 1) & 0x5555555555555555)
    boards = (boards & 0x3333333333333333) + (right(boards, 2) & 0x3333333333333333)
    return right(((boards + right(boards, 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101, 56)
