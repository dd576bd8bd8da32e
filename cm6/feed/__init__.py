"""From the schedule to batches in host memory: which entries a step takes, and their rows."""
