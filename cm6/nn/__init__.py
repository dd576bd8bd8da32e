"""Transformer parts that tasks share, and the looped trunk.

A tensor's name ends in its shape: B batch, T tokens, D width, H heads, K head size, Y targets, C classes, F features,
M moves, P pieces, L layers, S steps of a trajectory, N several of these flattened.
"""
