#!/bin/bash
# Check cm6 on a CUDA machine, in under ten minutes, with one GPU or more and no network:
#
#     launch/gpu-check.sh [--out DIR]
#
# Run `make install` first, or name an interpreter that has cm6's requirements and pytest in PYTHON.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-$checkout/.venv/bin/python}" -m benchmarks.gpu_check "$@"
