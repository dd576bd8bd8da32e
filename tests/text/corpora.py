"""Documents and tokenizers that are made from a seed."""

import functools
import json
import random

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

END = "<|endoftext|>"
PLANTED = "the zebra's code is 4096 and no more"
KINDS = "bytes", "pieces", "fallback", "wordpiece"

_SYLLABLES = "ka", "to", "mi", "ra", "sen", "lu", "é", "the", "in", "語"
_LETTERS = sorted(set("".join(_SYLLABLES) + PLANTED + ".,<>/|\nabcdefghijklmnopqrstuvwxyz") - {" "})


def some_text(rng, words):
    word = lambda: "".join(rng.choices(_SYLLABLES, k=rng.randint(1, 3)))  # noqa: E731
    return "".join(word() + rng.choices([" ", ", ", ".\n", "\n\n"], [20, 2, 2, 1])[0] for _ in range(words)) + word()


def some_documents(count=60, seed=0):
    rng = random.Random(seed)
    return [{"id": f"doc {number}", "text": some_text(rng, rng.randint(3, 30))} for number in range(count)]


def jsonl(documents):
    return "".join(json.dumps(document, ensure_ascii=False) + "\n" for document in documents)


@functools.cache
def tokenizer_of(kind):
    """In the manner of GPT-2, T5, Llama 2 or BERT."""
    texts = [document["text"] for document in some_documents()]
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=[END], initial_alphabet=alphabet)
        tokenizer.train_from_iterator(texts, trainer)
    elif kind == "pieces":
        pieces = ["▁", *_LETTERS, *(start + syllable for start in ("", "▁") for syllable in _SYLLABLES)]
        scored = [(piece, -3 - number / 100) for number, piece in enumerate(dict.fromkeys(pieces))]
        tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *scored], 0))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.add_special_tokens(["<unk>", "</s>"])
    elif kind == "fallback":
        merges = [("k", "a"), ("t", "o"), ("▁", "ka"), ("▁", "to"), ("i", "n"), ("▁", "in")]
        pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁katoin", *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        tokenizer.add_special_tokens(["</s>"])
    else:
        pieces = ["[UNK]", "[SEP]", *(start + part for start in ("", "##") for part in (*_LETTERS, *_SYLLABLES))]
        tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(dict.fromkeys(pieces))}))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(["[UNK]", "[SEP]"])
    return tokenizer


def saved_tokenizer(folder, kind="bytes"):
    """With what published files often have, and cm6 must turn off."""
    tokenizer = Tokenizer.from_str(tokenizer_of(kind).to_str())
    first = tokenizer.id_to_token(0)
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {first}", special_tokens=[(first, 0)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=500)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def stored_documents(folder, side=""):
    """Each one's tokens by its id, read by the format's description."""
    tokens, table, names = (np.load(folder / f"{side}{name}.npy") for name in ("tokens", "documents", "names"))
    ids = [name.tobytes().decode() for name in np.split(names, table["name_end"])[:-1]]
    return dict(zip(ids, (part.tolist() for part in np.split(tokens, table["end"])[:-1]), strict=True))
