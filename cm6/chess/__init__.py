"""Chess: PGN, books and tablebases, rows and their schedule, the board task, evaluation and play."""
