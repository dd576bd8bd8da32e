"""Chess files in, positions and moves out: games, opening books, tablebases, and the encoder that makes rows."""
