#!/bin/bash
# Prepare chess in shards, one for each task of a job array. The task that starts first reads the games for all, and the
# one that finishes last joins the shards as DIR/all.
#
#     sbatch --array=1-20 launch/prepare.sbatch 20 DIR --layout v2 --source0 month.pgn.zst
#
# After the number of shards and DIR come the flags of `cm6 prepare chess`. A shard that is there is left alone, so the
# same command, or one with --array=17, makes up for a task that failed. docs/preparing.md has the rest.
#
#SBATCH --job-name=cm6-prepare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=08:00:00
set -euo pipefail

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ || ${2:--} == -* || -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    echo "cm6: error: the form is: sbatch --array=1-N prepare.sbatch N DIR FLAG..." >&2
    exit 2
fi
count=$1 out=${2/#\~\//$HOME/}
shift 2

[[ -x .venv/bin/python ]] && python=.venv/bin/python || python=python3
cm6=("${PYTHON:-$python}" -m cm6)
shards=()
for number in $(seq "$count"); do shards+=("$out/shard-$number"); done

mkdir -p -- "$out"
own=$out/shard-$SLURM_ARRAY_TASK_ID
if [[ ! -e $own ]]; then
    "${cm6[@]}" prepare chess --workers "$SLURM_CPUS_PER_TASK" "$@" --shard "$SLURM_ARRAY_TASK_ID/$count" --out "$own"
fi

for shard in "${shards[@]}"; do [[ -e $shard ]] || exit 0; done
exec {lock}>>"$out/.lock" # Two tasks may finish together.
flock "$lock"
[[ -e $out/all ]] || "${cm6[@]}" join "${shards[@]}" --out "$out/all"
