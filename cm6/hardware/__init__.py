"""The device that a process computes on, torch's flags, and the random generators."""
