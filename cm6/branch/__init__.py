"""`cm6 branch` and `cm6 effect`: change one thing about a run, hold all the rest, and see what it did."""
