#!/bin/bash
# Train on two processes of this machine. The arguments are train.py's:
#
#     launch/local.sh --config configs/cpu.yaml --data DIR --run-dir RUN
#
# PROCESSES sets another count, and PYTHON another interpreter than the checkout's .venv.
set -euo pipefail
checkout=$(dirname "$0")/..

# train.threads decides the thread count. This only spares torchrun's warning.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec "${PYTHON:-$checkout/.venv/bin/python}" -m torch.distributed.run \
    --standalone --nproc_per_node="${PROCESSES:-2}" "$checkout/train.py" "$@"
