#!/bin/bash
# Train under SLURM, through as many time limits as it takes. The arguments are train.py's, and must name the run:
#
#     sbatch launch/train.sbatch --config configs/two-gpu.yaml --data DIR --run-dir RUN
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
set -uo pipefail

run='' previous=''
for argument in "$@"; do
    [[ $previous == --run-dir ]] && run=$argument
    [[ $argument == --run-dir=* ]] && run=${argument#*=}
    previous=$argument
done
if [[ -z $run ]]; then
    echo "cm6: error: train.sbatch needs --run-dir RUN, to know where the run's status is." >&2
    exit 2
fi
run=${run/#\~\//$HOME/}

# The warning becomes a file, which is safe even while Python is starting. Sent on as a signal, it would kill torchrun.
# So does a cancel: a cluster that tracks jobs with cgroups may send its SIGTERM to this shell alone.
warned=0 cancelled=0
mkdir -p -- "$run" || exit 2
flock --nonblock "$run/.lock" rm -f -- "$run/stop" # A stale one goes, but not one meant for a live launch.
trap '((warned++)) || touch -- "$run/stop"' USR1
trap 'cancelled=1; touch -- "$run/stop"' TERM

[[ -x .venv/bin/python ]] && python=.venv/bin/python || python=python3
python=${PYTHON:-$python}
restarts=${SLURM_RESTART_COUNT:-0}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
torchrun=("$python" -m torch.distributed.run --nproc_per_node="${PROCESSES:-${SLURM_GPUS_ON_NODE:-2}}")

if ((SLURM_JOB_NUM_NODES == 1)); then
    "${torchrun[@]}" --standalone -m cm6.train "$@" &
else
    # One torchrun for each node, with the cores of all its tasks, however many sbatch was asked for.
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        --cpus-per-task=$((SLURM_CPUS_PER_TASK * ${SLURM_NTASKS_PER_NODE:-1})) \
        "${torchrun[@]}" --nnodes="$SLURM_JOB_NUM_NODES" \
        --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID.$restarts" \
        --rdzv-endpoint="${RENDEZVOUS_HOST:-$(hostname)}:$((20000 + SLURM_JOB_ID % 10000))" -m cm6.train "$@" &
fi
launcher=$!
# A trapped signal ends `wait` early. The last one is for the exit status, which bash remembers.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher"
code=$?

# The trainer removes the stop file when it has saved and stopped. If the file is still there, the status is an old one.
if [[ -e $run/stop ]]; then
    rm -f -- "$run/stop"
elif ((warned)) && grep -q '"state": "paused"' "$run/status.json" && ((!cancelled)); then
    if ((restarts >= ${MAX_REQUEUES:-100})); then
        echo "cm6: the run is paused after $restarts requeues. Submit it again, or raise MAX_REQUEUES." >&2
        exit 1
    fi
    # One task of an array has the array's own id, by which scontrol would requeue all of its tasks.
    job=$SLURM_JOB_ID
    [[ -n ${SLURM_ARRAY_JOB_ID:-} ]] && job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    echo "cm6: the time limit is near, so job $job goes back into the queue."
    scontrol requeue "$job"
    exit
fi
exit "$code"
