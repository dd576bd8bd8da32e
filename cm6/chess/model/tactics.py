"""Rules of thumb about loose pieces, checks and forks, worked out from the board. It has no weights, and no search.

In a tensor's name, S is the two sides with the mover's first, P the six pieces, and K the hints about a move.
"""

import torch
from torch import Tensor, nn

from cm6.chess.model.sight import BISHOP, KING, KNIGHT, PAWN_CAPTURE, QUEEN, ROOK, Sight

HINTS = 10
SQUARE_HINTS = 8 + HINTS

_PAWN, _KNIGHT, _BISHOP, _ROOK, _QUEEN, _KING = range(6)
_NO_ATTACKER = 99.0


class Tactics(nn.Module):
    """Its numbers are small whole ones or quarters, which bf16 holds exactly."""

    worth_P: Tensor
    attacks_PTT: Tensor
    constant_buffers = True

    def __init__(self) -> None:
        super().__init__()
        attacks_PTT = torch.stack([PAWN_CAPTURE, KNIGHT, BISHOP, ROOK, QUEEN, KING]).float()
        self.register_buffer("attacks_PTT", attacks_PTT, persistent=False)
        self.register_buffer("worth_P", torch.tensor([1.0, 3, 3, 5, 9, 20]), persistent=False)

    def forward(self, sight: Sight, pieces_BTP: Tensor, reach_BTT: Tensor) -> tuple[Tensor, Tensor]:
        """Hints about each square and the moves of its piece, and about each piece of the mover's on each square."""
        men_BTSP = pieces_BTP[..., 1:].unflatten(2, (2, 6))
        worth_BTS = (men_BTSP * self.worth_P).sum(3)
        attackers_BTS, cheapest_BTS = self._attackers(sight.neighbours(pieces_BTP).float())
        unguarded_BTS, by_cheaper_BTS = attackers_BTS == 0, cheapest_BTS.flip(2) < worth_BTS
        hanging_BTS = (worth_BTS > 0) & ((attackers_BTS.flip(2) > attackers_BTS) | by_cheaper_BTS)
        flights_BTS = (self.attacks_PTT[_KING] @ men_BTSP[..., _KING]) * (worth_BTS == 0) * unguarded_BTS.flip(2)

        # What each piece would attack from each square: prey, which is loose or worth more, and the king.
        theirs_BT1, king_BT1 = worth_BTS[..., 1:], men_BTSP[:, :, 1, _KING:]
        prey_BTP = (theirs_BT1 > 0) & (unguarded_BTS[..., 1:] | (theirs_BT1 > self.worth_P))
        targets_BTN = torch.cat([prey_BTP.float(), king_BT1], 2)
        rook_BTN, bishop_BTN = sight.along_lines(pieces_BTP, targets_BTN).chunk(2, 1)
        pawn_BTN, knight_BTN, king_BTN = (self.attacks_PTT[piece] @ targets_BTN for piece in (_PAWN, _KNIGHT, _KING))
        seen = pawn_BTN, knight_BTN, bishop_BTN, rook_BTN, bishop_BTN + rook_BTN, king_BTN
        threats_BPT = torch.stack([one[..., piece] for piece, one in enumerate(seen)], 1)
        check_BPT = torch.stack([one[..., -1] for one in seen], 1).float()

        (ours_B1T, guards_B1T), flights_BT = attackers_BTS.mT.chunk(2, 1), flights_BTS[..., 1]
        covered_BPT = (flights_BT @ self.attacks_PTT.flatten(0, 1).T).unflatten(1, (6, 64))
        covered_BPT = covered_BPT + flights_BT[:, None] * (ours_B1T > 1)  # The king can't take a guarded piece.
        trap_BPT = check_BPT * (covered_BPT >= flights_BT.sum(1)[:, None, None])

        worth_P1, taken_B1T = self.worth_P[:, None], theirs_BT1.mT
        push_BPT = ((worth_P1 == 1) & (taken_B1T == 0)).float()  # Any other mover is among the attackers of its target.
        holds_BPT = (ours_B1T + push_BPT > guards_B1T) & (cheapest_BTS[:, None, :, 1] >= worth_P1)
        safe_BPT = ((guards_B1T == 0) | holds_BPT).float()
        gain_BPT = ((taken_B1T - (1 - safe_BPT) * worth_P1) / 4).clamp(-2, 2)
        fork_BPT = (threats_BPT > 1).float()
        safely = (hint * safe_BPT for hint in (check_BPT, trap_BPT, fork_BPT, threats_BPT > 0))
        hints_BPKT = torch.stack([check_BPT, trap_BPT, fork_BPT, *safely, safe_BPT, gain_BPT, gain_BPT.relu()], 2)

        in_reach_BTPK = (reach_BTT @ hints_BPKT.flatten(1, 2).mT).unflatten(2, (6, HINTS))
        own_moves_BTK = (in_reach_BTPK * men_BTSP[:, :, 0, :, None]).sum(2).clamp(-1, 1)
        flags = (flag.float() for flag in (unguarded_BTS, by_cheaper_BTS, hanging_BTS, flights_BTS))
        return torch.cat([*flags, own_moves_BTK], 2), hints_BPKT

    def _attackers(self, neighbours_BTF: Tensor) -> tuple[Tensor, Tensor]:
        """How many of each side's pieces attack each square, and the worth of the cheapest."""
        rook, bishop, knight, king, ahead, behind = neighbours_BTF.unflatten(2, (6, 2, 6)).unbind(2)
        by_piece = (
            torch.stack([behind[:, :, 0, _PAWN], ahead[:, :, 1, _PAWN]], 2),
            *(knight[..., _KNIGHT], bishop[..., _BISHOP], rook[..., _ROOK]),
            *(rook[..., _QUEEN] + bishop[..., _QUEEN], king[..., _KING]),
        )
        counts_PBTS = torch.stack(by_piece)
        return counts_PBTS.sum(0), torch.where(counts_PBTS > 0, self.worth_P[:, None, None, None], _NO_ATTACKER).amin(0)
