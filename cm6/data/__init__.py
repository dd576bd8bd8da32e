"""A curriculum on disk: its manifest, schedule and rows, and which of them each step takes. None of it needs torch."""
