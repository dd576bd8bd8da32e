"""The models. Each maps rows to logits for the three targets.

A tensor's name ends in its shape: B batch, T tokens, D width, H heads, K head size, Y targets, C classes, F features,
M moves.
"""
