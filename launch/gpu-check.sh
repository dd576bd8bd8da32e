#!/bin/bash
# Check cm6 on a CUDA machine: the tests marked cuda, then the throughput and MFU of configs/two-gpu.yaml,
# beside the same model with determinism off.
# Run `make install` first, or name an interpreter that has cm6's requirements and pytest in PYTHON.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHON=${PYTHON:-.venv/bin/python}

gpus=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
if ((gpus == 0)); then
    echo "cm6: error: torch sees no GPU. Check nvidia-smi, and that torch is a CUDA build." >&2
    exit 2
fi

# A failed test doesn't stop the measurement, so that one visit to the machine tells everything.
status=0
"$PYTHON" -m pytest -m cuda --durations=5 || status=$?

"$PYTHON" -m torch.distributed.run --standalone --nproc_per_node=$((gpus > 1 ? 2 : 1)) \
    -m benchmarks.loop --config two-gpu --turns 6 --steps 100
exit "$status"
