"""One training step: the backward pass over all lanes, and the update. `train_step.py` puts them together."""
