"""`cm6 blame`: the derivative of a loss by each state's weight, through the whole run (Ilyas and Engstrom, 2025)."""
