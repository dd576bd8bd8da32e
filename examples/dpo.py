"""Direct preference optimization (Rafailov and others, 2023) with LoRA, as a task that derives from `hf`.

torchrun --nproc_per_node=2 examples/dpo.py pairs.jsonl [MODEL]    # lines with a prompt, a chosen and a rejected text
cm6 sample runs/dpo --trust-code --chat --prompt "Hello"
cm6 export runs/dpo --trust-code --format hf
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import cm6
from cm6.text.chat import Chat
from cm6.text.hf import HuggingFace


class Preference(HuggingFace):
    def __init__(self, data, beta=0.1, **options):
        super().__init__(data, **options)
        self.beta = beta

    def forward(self, batch):
        """The model without its adapter is the reference."""
        with torch.no_grad(), self.model.disable_adapter():
            reference = self.token_losses(batch).sum(1)
        chosen, rejected = (reference - self.token_losses(batch).sum(1)).view(-1, 2).T
        return cm6.Losses(-logsigmoid(self.beta * (chosen - rejected)), metrics={"accuracy": chosen > rejected})


def collate(chat, pairs):
    """Two sequences for each pair. `y` has the token after each place, or -100 where that is not the assistant's."""
    x, y = [], []
    for pair in pairs:
        for answer in (pair["chosen"], pair["rejected"]):
            messages = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": answer}]
            tokens, trained = map(torch.tensor, chat.encode({"messages": messages})[1:])
            x.append(tokens[:-1])
            y.append(tokens.where(trained, -100)[1:])
    return {"x": pad_sequence(x, batch_first=True), "y": pad_sequence(y, batch_first=True, padding_value=-100)}


def main(file, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    pairs = [json.loads(line) for line in Path(file).read_text().splitlines()]
    settings = {"model.options.name": name, "model.options.lora": {"r": 16}, "train.lr": 2e-4, "train.micro_batch": 2}
    together = partial(collate, Chat(AutoTokenizer.from_pretrained(name)))
    return cm6.fit(Preference, pairs, "runs/dpo", settings | {"train.precision": "auto"}, collate=together)


if __name__ == "__main__":
    main(*sys.argv[1:])
