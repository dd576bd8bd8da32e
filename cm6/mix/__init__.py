"""`cm6 mix`: one schedule over several curricula, from a recipe of stages."""
