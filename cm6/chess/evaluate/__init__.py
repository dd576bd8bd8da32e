"""`cm6 eval`: how often a model finds the move, in games, in puzzles and in its own curriculum."""
