"""Optimizers and schedulers: the standard ones, a task's own, their rates and their state."""
