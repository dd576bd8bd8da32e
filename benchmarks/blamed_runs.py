"""Small runs of the kinds that people train, with the shipped optimizer settings, and questions to ask about each."""

import contextlib
import gzip
import io
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from sklearn.datasets import load_digits
from torch import Tensor, nn

import cm6
from cm6.config.loading import load_config
from cm6.data.opening import open_curriculum
from cm6.types import Array, Rows

FASHION = Path("/usr/share/datasets/fashion-mnist")
SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
_TEMPLATE = (
    "{% for m in messages %}{{ 'Q: ' + m.content + '\\nA:' if m.role == 'user' else ' ' + m.content + eos_token }}"
    "{% endfor %}"
)


@dataclass(frozen=True)
class Case:
    run: cm6.Run
    targets: Rows  # that training hasn't seen. Each is a question.
    likeness: Callable[[Rows, Rows], Array]  # by target and training row: what a search would rank the rows by

    def searched(self) -> Array:
        """For each target, the states that were trained on, the most alike first."""
        curriculum, ids = open_curriculum(self.run.path.with_name("data")), np.unique(self.run.exposures()["state"])
        return ids[(-self.likeness(self.targets, curriculum.rows(ids, 0 * ids))).argsort(kind="stable")]


@dataclass(frozen=True)
class Inputs:
    folder: Path  # for the curriculum and the run
    data: Path  # as docs/measurements.md describes it
    seed: int  # of the run, and of the choice of its samples and targets
    targets: int

    def fit(self, task: Any, settings: dict[str, Any], config: str | None = None) -> cm6.Run:
        shipped = load_config(Path(config)).model_dump(exclude_unset=True, exclude={"run"}) if config else {}
        flat = {f"{part}.{key}": value for part, values in shipped.items() for key, value in values.items()}
        own = {"train.seed": self.seed, "run.validate_every": None, "run.probe_every": None}
        with contextlib.redirect_stdout(io.StringIO()):
            return cm6.fit(task, self.folder / "data", self.folder / "run", flat | settings | own)

    def held_out(self, among: Array | None = None) -> Rows:
        rows = open_curriculum(self.folder / "data").held_out()[0]
        among = np.arange(min(map(len, rows.values()))) if among is None else among
        chosen = np.random.default_rng(self.seed).choice(among, self.targets, replace=False)
        return {name: array[chosen] for name, array in rows.items()}


class Digits(cm6.Task):
    def __init__(self, data: object, width: int = 128, relu: bool = False) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.ReLU() if relu else nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 10)
        )

    def matrices(self) -> list[nn.Parameter]:
        return [self.get_parameter("net.0.weight")]

    def forward(self, batch: dict[str, Tensor]) -> cm6.Losses:
        return cm6.cross_entropy(self.net(batch["x"]), batch["y"])


class ConvNet(cm6.Task):
    def __init__(self, data: object, squared_error: bool = False) -> None:
        super().__init__()
        self.squared_error = squared_error
        sizes = (1, 16), (16, 32), (32, 32)
        layers = [(nn.Conv2d(*size, 3, 2, 1, bias=False), nn.BatchNorm2d(size[1]), nn.ReLU()) for size in sizes]
        self.net = nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))

    def forward(self, batch: dict[str, Tensor]) -> cm6.Losses:
        logits = self.net(batch["x"] / 255)
        if self.squared_error:
            return cm6.Losses((logits - nn.functional.one_hot(batch["y"].long(), 10)).square().sum(1))
        return cm6.cross_entropy(logits, batch["y"])


def nearest(targets: Rows, rows: Rows) -> Array:
    """Those with the target's label come first, and among them the nearest by their values."""
    ours, theirs = (torch.tensor(some["x"], dtype=torch.float32).flatten(1) for some in (targets, rows))
    distances = torch.cdist(ours, theirs).numpy()
    return (targets["y"][:, None] == rows["y"]) - distances / (1 + distances.max())


def same_move(targets: Rows, rows: Rows) -> Array:
    """Those with the target's move come first, then those with one of its squares, by the squares that are alike."""
    alike = (targets["x"][:, None, :64] == rows["x"][:, :64]).mean(2)
    return (targets["y"][:, None, :2] == rows["y"][:, :2]).sum(2) + alike / 2


def bm25(queries: list[list[Any]], documents: list[list[Any]]) -> Array:
    """Okapi's, with k1 = 1.5 and b = 0.75."""
    counts, lengths = list(map(Counter, documents)), np.array(list(map(len, documents)))
    scores = np.zeros((len(queries), len(documents)))
    for row, query in zip(scores, queries, strict=True):
        for term in query:
            found = np.array([count[term] for count in counts])
            rarity = np.log(1 + (len(found) - (found > 0).sum() + 0.5) / ((found > 0).sum() + 0.5))
            row += rarity * found * 2.5 / (found + 1.5 * (0.25 + 0.75 * lengths / lengths.mean()))
    return scores


def shared_tokens(length: int) -> Callable[[Rows, Rows], Array]:
    """BM25, whose terms are runs of so many tokens."""

    def terms(rows: Rows) -> list[list[Any]]:
        ends = rows.get("length", [None] * len(rows["x"]))
        texts = (x[:end].tolist() for x, end in zip(rows["x"], ends, strict=True))
        return [[tuple(text[at : at + length]) for at in range(len(text) + 1 - length)] for text in texts]

    return lambda targets, rows: bm25(terms(targets), terms(rows))


def digits(inputs: Inputs, passes: float = 9, settings: Mapping[str, Any] = {}) -> Case:
    (x, y), order = load_digits(return_X_y=True), np.random.default_rng(inputs.seed).permutation(1797)
    training, test = ({"x": x[part].astype("f4") / 16, "y": y[part]} for part in np.split(order, [1400]))
    cm6.prepare_arrays(training, inputs.folder / "data", validation=test, passes=passes)
    return Case(inputs.fit(Digits, {"train.lanes": 1, "train.micro_batch": 64, **settings}), inputs.held_out(), nearest)


def fashion(inputs: Inputs, squared_error: bool = False) -> Case:
    """The targets are among the fifth of the test images on which the model does worst."""
    files = (
        gzip.decompress((FASHION / f"train-{kind}-ubyte.gz").read_bytes()) for kind in ("images-idx3", "labels-idx1")
    )
    x, y = (np.frombuffer(file, np.uint8, offset=offset) for file, offset in zip(files, (16, 8), strict=True))
    parts = np.split(np.random.default_rng(inputs.seed).permutation(len(y))[:4500], [4000])
    training, test = ({"x": x.reshape(-1, 1, 28, 28)[part], "y": y[part]} for part in parts)
    cm6.prepare_arrays(training, inputs.folder / "data", validation=test, passes=5)
    run = inputs.fit(ConvNet, {"model.options.squared_error": squared_error, "train.lanes": 1, "train.micro_batch": 64})
    with torch.no_grad():
        losses = run.model()({name: torch.tensor(array) for name, array in test.items()}).loss
    return Case(run, inputs.held_out(losses.argsort()[-100:].numpy()), nearest)


def text(inputs: Inputs) -> Case:
    from cm6.text.tokens import prepare_tokens

    prepare_tokens(inputs.data / "text/input.txt", inputs.folder / "data", block_size=32, seed=inputs.seed)
    size = {"model.width": 48, "model.layers": 2, "train.max_steps": 1000, "train.lanes": 1, "train.micro_batch": 12}
    return Case(inputs.fit("causal", size, "text"), inputs.held_out(), shared_tokens(3))


def chess(inputs: Inputs) -> Case:
    from cm6.chess.prepare.build import prepare_chess
    from cm6.chess.prepare.recipe import Recipe

    games = inputs.data / "human/lichess-export-club.pgn.zst"
    prepare_chess(Recipe([games], max_states=3200, theory_share=0, seed=inputs.seed), inputs.folder / "data")
    return Case(inputs.fit("board", {}, "tiny"), inputs.held_out(), same_move)


def chat(inputs: Inputs) -> Case:
    """On the shortest of GSM8K's problems. distilgpt2 takes a third of the time of the config's own model."""
    import transformers

    from cm6.text.tokenizing import prepare_chat

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(inputs.folder / "tokenizer")
    with zstandard.open(inputs.data / "chat/gsm8k-train.jsonl.zst", "rt") as file:
        shortest = np.random.default_rng(inputs.seed).permutation(sorted(file, key=len)[:600])[:450]
    (problems := inputs.folder / "problems.jsonl").write_text("".join(shortest))
    where = [problems], inputs.folder / "data", inputs.folder / "tokenizer"
    prepare_chat(*where, 128, "question", "answer", validation_share=0.1, workers=1)
    return Case(inputs.fit("hf", {"model.options.name": DISTILGPT2}, "chat"), inputs.held_out(), shared_tokens(1))


def wikitext(inputs: Inputs, settings: Mapping[str, Any] = {}) -> Case:
    from cm6.text.tokenizing import prepare_text

    paragraphs = inputs.data / "text/wikitext-2-valid.jsonl.zst"
    prepare_text(
        [paragraphs], inputs.folder / "data", DISTILGPT2, 16, seed=inputs.seed, validation_share=0.01, workers=1
    )
    return Case(inputs.fit("hf", {"train.max_steps": 64, **settings}, "hf"), inputs.held_out(), shared_tokens(1))
