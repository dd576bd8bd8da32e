#!/bin/bash
# Run a training script or a cm6 command under SLURM, through as many time limits as it takes:
#
#     sbatch train.sbatch my_script.py ARGUMENT...
#     sbatch train.sbatch cm6 blame RUN
#     sbatch train.sbatch --config two-gpu --data DIR --run-dir RUN              # the flags of cm6 train
#     sbatch --array=0-2 train.sbatch --sweep train.lr=1e-4,3e-4,1e-3 my_script.py
#
# Flags given to sbatch override the lines below, --nodes too. docs/slurm.md has the rest.
#
#SBATCH --job-name=cm6
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning before the time limit would end this job while Python is still starting.
trap '' USR1

# Load your cluster's modules or activate an environment here.

[[ -x .venv/bin/python ]] && python=.venv/bin/python || python=python3
exec "${PYTHON:-$python}" -m cm6.slurm "$@"
