"""The board model. cm6/nn says what the letters in a tensor's name mean."""
