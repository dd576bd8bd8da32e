"""Questions about a curriculum or a run. Each answer is a plain dict for --json, with a function that renders it."""
