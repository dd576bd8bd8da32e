import random

import pytest

from cm6.chess.prepare.rows import prepare_rows
from tests.chess.prepare.own_rows import some_rows, write_composite
from tests.harness import DEVICES, Run, slow


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["rows", "composite", "tokens", slow("looped")])
def test_a_pause_and_a_change_of_process_count_change_nothing(data, text_data, tmp_path, kind, device):
    settings = [f"run.device={device}", "model.loops=4" if kind == "looped" else "model.kind=causal"]
    folder, order = {"tokens": text_data, "looped": data}.get(kind, tmp_path / "rows"), None
    if kind == "composite":
        entries = [(0, source, row, 0) for source in range(2) for row in range(35)]
        entries += [(1, 1, row, exposure) for row in range(10) for exposure in range(3)]
        order = write_composite(tmp_path / "order.bin", random.Random(0).sample(entries, len(entries)))
        settings += ["train.split=strided", "train.tail=drop"]
    if not folder.exists():
        rows = some_rows()
        prepare_rows(rows | {"val_x": rows["x"][:9], "val_y": rows["y"][:9]}, folder, composite_schedule=order)

    straight, moved, reseeded = (Run(tmp_path / name, folder, tuple(settings)) for name in ("one", "two", "three"))
    assert moved.train("run.stop_after_step=2").torchrun("run.stop_after_step=5").state == ("paused", 5)
    assert moved.train().result == straight.train().result
    assert moved.losses.read_bytes() == straight.losses.read_bytes()
    reseeded.train("run.stop_after_step=2").rewrite_newest(lambda checkpoint: checkpoint["rank_rng"].reverse())
    assert reseeded.train("run.allow_inexact=true").result[0] != straight.result[0]
    assert reseeded.report["inexact"] == ["arithmetic"]
