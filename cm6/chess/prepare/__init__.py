"""Turns what the readers find into a curriculum."""
