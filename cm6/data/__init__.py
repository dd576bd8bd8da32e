"""The curriculum on disk: rows, labels, ties, the schedule and the manifest."""
