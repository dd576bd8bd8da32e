"""Writes a game in one of the many ways that PGN allows, or that real programs use."""

import chess

_COMMENTS = (
    *("", "1-0", "( e4", ") *", '[Event "x"]', "; 50% [%eval 0.3]", "line\nbreak", "Réti ♘", "a { b", "\n% x"),
    *('\n[Event "x"]\n[Site "y"]\n\n1. d4 1-0\n', "1-0\n\n1. e4"),
)
_FIGURINES = str.maketrans("KQRBN", "♔♕♖♗♘")


def tags_of(board):
    start = board.root()
    return {"Event": "Test", "WhiteElo": "1500"} | ({} if start == chess.Board() else {"FEN": start.fen()})


def plainly(board):
    header = "".join(f'[{name} "{value}"]\n' for name, value in tags_of(board).items())
    return f"{header}\n{board.root().variation_san(board.move_stack)} *\n\n"


def decorated(board, rng):
    tags = list((tags_of(board) | {"White": rng.choice(['A "B" C', "[x]", "{y", "1-0", "a\\\\b"])}).items())
    rng.shuffle(tags)
    between = rng.choice(["\n", "\n", "\n\n", " ", "\n% escaped\n", " ; note\n"])
    text = rng.choice(["", "\ufeff", "; a file's heading\n"]) + between.join(f'[{k} "{v}"]' for k, v in tags)
    text += rng.choice(["\n\n", "\n"])
    spell, position = rng.choice([_san, _san, _loose_san, _uci, chess.Board.lan, _figurines]), board.root()
    numbers = rng.choice([("{}. ", ""), ("{}.", "{}..."), ("", ""), ("{}. ", "{}. ... "), ("{} ", "{}....")])
    for move in board.move_stack:
        text += numbers[not position.turn].format(position.fullmove_number) + spell(position, move)
        text += _remarks(position, rng, 0) + rng.choice([" ", " ", "\n", "\t", "\n\n", "\n%1. h4 {\n"])
        position.push(move)
    return text + rng.choice(["1-0", "0-1", "1/2-1/2", "*", "", "* {the end}"]) + rng.choice(["\n\n", "\n", " \n"])


def _remarks(position, rng, depth):
    text = rng.choice(["", "", "", "", "!", "?!", " $14", "$1", " +-", " N", " ; a { remark\n"])
    if rng.random() < 0.15:
        text += rng.choice(["", " "]) + "{" + rng.choice(_COMMENTS) + "}"
    if depth < 2 and rng.random() < 0.1:
        other = position.san(rng.choice(list(position.legal_moves)))
        text += f" ({rng.choice(['', '{or} '])}{position.fullmove_number}. {other}{_remarks(position, rng, depth + 1)})"
    return text


def _san(board, move):
    return board.san(move)


def _loose_san(board, move):
    san = board.san(move).replace("O", "0").replace("=", "").rstrip("+#")
    return san + " e.p." * board.is_en_passant(move)


def _uci(board, move):
    return board.uci(move, chess960=board.fullmove_number % 2 == 0)


def _figurines(board, move):
    return board.san(move).translate(_FIGURINES)
