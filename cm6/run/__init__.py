"""A run from its launch to its last checkpoint. `launch.py` begins it, and `loop.py` is the training loop."""
