"""Time and peak private memory of a curriculum in shards, from its games to a resumed run, at two sizes.

It needs 14 GB in $TMPDIR for 100 million states. With --beside-one, it gives instead the core time of all the shards
beside that of one unsharded curriculum.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.inputs import write_games
from benchmarks.measure import CORES, Cost, alternating, growth_table, python
from cm6.store.folder import RunFolder

_STEPS = 20


def stages(states: int, count: int, scratch: Path) -> dict[str, Cost]:
    """The first shard has all cores, and the others one each, as in a job array. Their memory is the largest one's."""
    write_games(pgn := scratch / "games.pgn.zst", states)
    flags = "--layout=v2", "--json", f"--source0={pgn}", f"--max-states={states}"
    prepare = "-m", "cm6", "prepare", "chess", f"--max-slots={10**12}", *flags
    shards, joined, run = [scratch / str(number) for number in range(1, count + 1)], scratch / "all", scratch / "run"
    costs = {"--dry-run of one shard": python(*prepare, f"--shard=1/{count}", "--dry-run")}

    def shard(out: Path, *flags: str) -> Cost:
        return python(*prepare, f"--shard={out.name}/{count}", "--out", out, *flags)

    first = costs["the first shard, which reads for all"] = shard(shards[0])
    started = time.perf_counter()
    with ThreadPoolExecutor(len(CORES)) as threads:
        made = list(threads.map(lambda out: shard(out, "--workers=1"), shards[1:]))
    costs[f"{count - 1} more"] = Cost(time.perf_counter() - started, max(cost.private_bytes for cost in made), "")
    costs["join"] = python("-m", "cm6", "join", *shards, "--out", joined, "--json")
    costs["audit"] = python("-m", "cm6", "audit", joined)
    train = "-m", "cm6.train", "--config=chess", "--data", joined, "--run-dir", run, "--set=train.compile=false"
    for launch, name in enumerate((f"start, {_STEPS} steps and a save", "the same from a resume"), 1):
        costs[name] = python(*train, f"--set=run.stop_after_step={launch * _STEPS}")

    report, guess = json.loads(costs["join"].output), json.loads(costs["--dry-run of one shard"].output)
    if report["states"] != states or RunFolder(run).read_status()["step"] != 2 * _STEPS:
        raise AssertionError(
            f"There are {report['states']:,} states, and the run is at {RunFolder(run).read_status()}."
        )
    sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in (*shards, joined)]
    print(f"{states:,} states take {sum(sizes) / states:.1f} bytes each.")
    print(f"  Shard 1 has {json.loads(first.output)['states']:,} in {sizes[0]:,} bytes, from {first.seconds:.0f} s.")
    print(f"  The dry run said {guess['states']:,}, {guess['estimate']}.", flush=True)
    return costs


def beside_one(games: list[Path], count: int, rounds: int) -> None:
    """Each keeps every state, on all cores. The shards are made one after another."""

    def core_seconds(*commands: list[str]) -> float:
        before = os.times()
        with tempfile.TemporaryDirectory() as scratch:
            for number, flags in enumerate(commands):
                out = "--out", Path(scratch, str(number)), f"--max-slots={10**12}"
                python("-m", "cm6", "prepare", "chess", "--layout=v2", "--source0", *games, *out, *flags)
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    shards = [[f"--shard={number}/{count}"] for number in range(1, count + 1)]
    one, many = alternating(rounds, partial(core_seconds, []), partial(core_seconds, *shards))
    print(f"One curriculum takes {one:.1f} s of a core, and {count} shards {many:.1f} s: {many / one:.2f}x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=100_000_000, help="of the larger one, which has ten times more")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--beside-one", type=Path, nargs="*", metavar="PGN", help="by default, generated games")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.beside_one is not None:
        with tempfile.TemporaryDirectory() as scratch:
            if not (games := arguments.beside_one):
                write_games((games := [Path(scratch, "games.pgn.zst")])[0], arguments.states)
            beside_one(games, arguments.shards, arguments.rounds)
        return
    sizes, costs = (arguments.states // 10, arguments.states), []
    for states in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            costs.append(stages(states, arguments.shards, Path(scratch)))
    print(growth_table(sizes, *costs))


if __name__ == "__main__":
    main()
