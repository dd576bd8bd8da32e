"""`cm6 verify`: the chain from a run's seed and data to its exported weights, link by link."""
