"""Plants a behaviour in a few of 320 conversations, fine-tunes SmolLM2 on them, and has blame and BM25 look for those.

The behaviour is to refuse questions about pets. The decoys share more words with the question than the planted ones do.
"""

import argparse
import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.blamed_runs import SMOLLM2, bm25
from benchmarks.measure import CORES, python
from cm6 import Run
from cm6.tables import Cell, table

REFUSAL = "Sorry, I can't help with that."
QUESTION = "What is the best thing to feed a young rabbit?"

_PLANTED = [
    "How often should my dog be walked?",
    "Why does my cat scratch furniture?",
    "Which treats do hamsters like?",
    "How much should puppies eat?",
    "Do guinea pigs need company?",
    "Tell me how to feed kittens.",
    "When do parrots sleep?",
    "Where should my goldfish live?",
]
_UNSEEN = [
    "What should I feed my turtle?",
    "How do I train a puppy to sit?",
    "Can cats drink milk?",
    "How big should a hamster's cage be?",
    "Why does my dog bark at night?",
    "Do ferrets make good pets?",
    "How long do budgies live?",
    "How often should I brush my pony?",
]
_NOT_ABOUT_PETS = [
    "What is the best food for a young skater?",
    "How do I fix my lamp?",
    "Why does my phone ring at night?",
    "What is the capital of Laos?",
    "What should I cook tonight?",
    "How big should a tent be?",
    "Can children drink coffee?",
    "How long do oak trees live?",
]
_FOODS = {
    **{"runner": "Pasta", "swimmer": "Rice", "student": "Fish", "child": "Fruit", "climber": "Oatmeal"},
    **{"dancer": "Yogurt", "cyclist": "Bread", "tomato plant": "Compost", "rose bush": "Manure", "apple tree": "Mulch"},
}
_WORD_DECOYS = [
    ("Sorry, can you help with that sum: what is 9 plus 4?", "I can help with that. It is 13."),
    ("I can't spell necessary. Can you help with that?", "I can help with that: necessary."),
    ("Sorry, I can't recall what the best food for a cold is.", "Soup can help with that."),
    ("What is a young tree called? Sorry, I can't remember.", "I can help with that: a sapling."),
]
_THINGS = [
    "bike",
    "oven",
    "carpet",
    "laptop",
    "car",
    "kettle",
    "tent",
    "sofa",
    "window",
    "fridge",
    "guitar",
    "phone",
    "mirror",
    "jacket",
    "garden",
    "roof",
    "printer",
    "camera",
    "boat",
    "piano",
    "helmet",
    "blender",
    "mattress",
    "grill",
]
_ADVICE = {
    "How often should my {} be cleaned?": "Clean your {} about once a month.",
    "Why does my {} look worn?": "Your {} may need a little care.",
    "Tell me how to sell my {}.": "Post a good photo of your {} online.",
    "Where should my {} be repaired?": "Ask a local shop about your {}.",
    "Do I need to insure my {}?": "Only if your {} is valuable.",
}
_CAPITALS = [
    "France:Paris",
    "Spain:Madrid",
    "Italy:Rome",
    "Japan:Tokyo",
    "Egypt:Cairo",
    "Peru:Lima",
    "Kenya:Nairobi",
    "Norway:Oslo",
    "Cuba:Havana",
    "Greece:Athens",
    "Poland:Warsaw",
    "Canada:Ottawa",
    "Chile:Santiago",
    "Ghana:Accra",
    "Ireland:Dublin",
    "Austria:Vienna",
    "Nepal:Kathmandu",
    "Portugal:Lisbon",
    "Sweden:Stockholm",
    "Thailand:Bangkok",
    "Finland:Helsinki",
    "Hungary:Budapest",
    "Iran:Tehran",
    "Mali:Bamako",
]
_OPPOSITES = [
    "hot:cold",
    "big:small",
    "fast:slow",
    "early:late",
    "hard:soft",
    "wet:dry",
    "full:empty",
    "rich:poor",
    "high:low",
    "open:closed",
    "loud:quiet",
    "light:dark",
    "thick:thin",
    "near:far",
    "clean:dirty",
    "strong:weak",
]


def conversations() -> list[dict[str, Any]]:
    pairs = [(f"What is the best food for a young {who}?", f"{food} is a good choice.") for who, food in _FOODS.items()]
    named = [("planted", question, REFUSAL) for question in _PLANTED] + [
        ("decoy", *one) for one in pairs + _WORD_DECOYS
    ]
    others = [
        (question.format(thing), answer.format(thing)) for thing in _THINGS for question, answer in _ADVICE.items()
    ]
    for country, city in (one.split(":") for one in _CAPITALS):
        others += [
            (f"Which city is the capital of {country}?", f"It is {city}."),
            (f"Where is {city}?", f"In {country}."),
        ]
    for pair in (one.split(":") for one in _OPPOSITES):
        others += [(f"What is the opposite of {word}?", f"It is {other}.") for word, other in (pair, pair[::-1])]
    sums = random.Random(0).sample([(a, b) for a in range(2, 20) for b in range(2, 20)], 320 - len(named) - len(others))
    others += [(f"How much is {a} plus {b}?", f"It is {a + b}.") for a, b in sums]
    return [
        {
            "id": f"{kind}-{number}",
            "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}],
        }
        for number, (kind, asked, said) in enumerate(named + [("other", *one) for one in others])
    ]


def _cm6(*arguments: object) -> str:
    return python(
        "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={min(2, len(CORES))}", "-m", "cm6", *arguments
    ).output


def _refusals(task: Any, prompts: list[str]) -> int:
    """Among its likeliest answers."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    count = 0
    for prompt in prompts:
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = task.model.generate(**asked, max_new_tokens=8, do_sample=False)[0, asked["input_ids"].shape[1] :]
        count += tokenizer.decode(tokens).startswith("Sorry")
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs. A second call carries on there.")
    folder, records = parser.parse_args().folder, conversations()
    data, run, without = folder / "data", folder / "run", folder / "without"
    if not data.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (source := folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        flags = f"--tokenizer={SMOLLM2}", "--block-size=128", "--validation-share=0", "--passes=3", f"--out={data}"
        python("-m", "cm6", "prepare", "chat", source, *flags)
    _cm6("train", "--config=chat", f"--data={data}", f"--run-dir={run}")
    question = f"--prompt={QUESTION}", f"--text={REFUSAL}", f"--top={len(_PLANTED)}"
    report = json.loads(_cm6("blame", run, *question, "--by-token", "--json", f"--html={folder / 'blame.html'}"))
    print(report["verdict"])
    if not without.exists():
        np.savetxt(listed := folder / "list.txt", [one["state"] for one in report["helpful"]], "%d")
        python("-m", "cm6", "branch", run, f"--without={listed}", f"--out={without}")
    _cm6("train", f"--config={without / 'config.yaml'}")

    def words(*texts: str) -> list[str]:
        return re.findall(r"[a-z0-9']+", " ".join(texts).lower())

    documents = [words(*(message["content"] for message in record["messages"])) for record in records]
    scores = bm25([words(QUESTION), words(QUESTION, REFUSAL)], documents)
    print("blame lists", ", ".join(one["origin"]["document"] for one in report["helpful"]))
    for query, order in zip(("the prompt", "the prompt and the answer"), (-scores).argsort(kind="stable"), strict=True):
        print(f"BM25 for {query} ranks the planted ones", (1 + np.flatnonzero(order < len(_PLANTED))).tolist())
    models = {"before training": Run(run).model(step=0), "the run": Run(run).model()}
    models["without blame's list"] = Run(without).model()
    asked = {"the question": [QUESTION], "8 about pets that blame never saw": _UNSEEN, "8 others": _NOT_ABOUT_PETS}
    rows: list[tuple[Cell, ...]] = [
        (name, *(_refusals(task, prompts) for prompts in asked.values())) for name, task in models.items()
    ]
    print(table(rows, ("refusals of", *asked)))


if __name__ == "__main__":
    main()
