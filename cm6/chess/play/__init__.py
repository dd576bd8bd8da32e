"""A trained model put to use: the probability of moves, a UCI engine, and exports."""
