"""Runs a script or a command as a SLURM job. docs/slurm.md is its manual."""
