"""`cm6 effect`: what excluding some samples does to a run, beside what excluding others does."""
