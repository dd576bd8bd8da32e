"""A pretrained model is fine-tuned under `train.shard`, whole or with LoRA."""

import pytest
import torch
import transformers

from cm6 import Run as Opened
from cm6.text.tokenizing import prepare_chat
from tests.harness import DEVICES, Run, slow
from tests.text.chats import publish_chat_model, some_conversations
from tests.text.corpora import jsonl
from tests.train.test_sharding import SHARD, SIX_LANES, assert_close

SETTINGS = "model.kind=hf", "train.lr=0.003", "train.warmup_steps=0", "train.max_steps=4", *SIX_LANES
CHECKPOINTING = "model.options.gradient_checkpointing=true"
LORA = "model.options.lora={r: 3, lora_dropout: 0.1}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = publish_chat_model(tmp_path_factory.mktemp("sharded") / "base")
    (file := base.with_name("a.jsonl")).write_text(jsonl(some_conversations()))
    prepare_chat([file], base.with_name("data"), base, 64, validation_share=0.1, passes=2)
    return base


@pytest.fixture
def tuning(base, tmp_path):
    common = *SETTINGS, "train.optimizer=adamw", f"model.options.name={base}"
    return lambda name, *settings: Run(tmp_path / name, base.with_name("data"), (*common, *settings))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [(), slow((LORA, "train.precision=bf16"))], ids=["whole", "lora"])
def test_any_number_of_processes_and_checkpointing_give_the_same_bytes(tuning, settings, device, cm6, tmp_path):
    straight, moved = (tuning(name, SHARD, *settings, f"run.device={device}") for name in ("straight", "moved"))
    moved.torchrun("run.stop_after_step=2", CHECKPOINTING)
    assert moved.train().result == straight.train().result
    assert_close(straight, tuning("plain", *settings, f"run.device={device}").train(), 0.01 if settings else 1e-4)

    cm6("export", moved.path, "--format=hf", "--out", tmp_path / "export")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype=torch.float32)
    x = torch.arange(5, 15)[None]
    torch.testing.assert_close(exported(x).logits, Opened(moved.path).model().inner(x).logits)


@pytest.mark.slow
def test_blame_gives_a_sharded_bf16_base_the_forecasts_of_a_whole_one(tuning, cm6):
    runs = (
        tuning(str(len(more)), LORA, "train.precision=bf16", *more).train() for more in ((), (SHARD, CHECKPOINTING))
    )
    tables = (cm6("blame", run.path, "--prompt=ka", "--text=mira", "--check=0", "--csv").split()[1:] for run in runs)
    whole, sharded = ([float(line.split(",")[1]) for line in sorted(lines)] for lines in tables)
    assert sharded == pytest.approx(whole, abs=0.1 * max(whole))
