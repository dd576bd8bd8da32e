"""Which files of a folder are for training, validation or testing, by their names and those of their folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from enum import Enum
from os.path import commonprefix
from pathlib import Path, PurePath

from cm6.errors import UserError
from cm6.reading import content_suffix


class Split(Enum):
    TRAINING = "train(ing)?"
    VALIDATION = "val|valid|validation|dev"
    TESTING = "test(ing)?|eval(uation)?|holdout|heldout"


_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLERS = {"set", "data", "dataset", "split", "part", "shard", "of"}
_ENDINGS = re.compile(r"(\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv|txt|md|bin|npy|zstd?|gz|bz2|xz))+$", re.I)
_PATTERNS = {split: re.compile(f"({split.value})(set|data)?") for split in Split}


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(_ENDINGS.sub("", name))]


def _splits_in(words: Iterable[str]) -> set[Split]:
    return {split for word in words for split, pattern in _PATTERNS.items() if pattern.fullmatch(word)}


def _subject(name: str) -> tuple[str, ...]:
    """What a name says apart from its split.

    >>> _subject("gsm8k_train.jsonl"), _subject("testSet-00001-of-00002.parquet")
    (('gsm', 'k'), ())
    """
    return tuple(word for word in _words(name) if word not in _FILLERS and not _splits_in([word]))


def says_held_out(name: str) -> bool:
    return bool(_splits_in(_words(name)) - {Split.TRAINING})


def named_splits(names: Collection[str]) -> dict[str, set[Split]]:
    """For the names in one folder that have any. Words that they all begin with, such as `training_data`, are none."""
    words = {name: own for name in names if _splits_in(own := _words(name))}
    shared = len(commonprefix(list(words.values())))
    if all(_splits_in(own[shared:]) for own in words.values()):
        return {name: _splits_in(own[shared:]) for name, own in words.items()}
    return {name: _splits_in(own) for name, own in words.items()}


def _meant_as_splits(below: dict[str, list[PurePath]]) -> dict[str, set[Split]]:
    """Of the names in one folder, each with its files. A story may well be called the-last-train.txt."""
    named = named_splits(below)
    are_most = 2 * sum(len(below[name]) for name in named) > sum(map(len, below.values()))
    if not named or (are_most and any(Split.TRAINING in splits for splits in named.values())):
        return named
    variety = Counter(subject for subject, _ in {(_subject(name), frozenset(named.get(name, ()))) for name in below})

    def is_meant(name: str) -> bool:
        is_manual = all(content_suffix(Path(file)) == ".md" for file in below[name])  # It has such as testing.md.
        return not is_manual and (not _subject(name) or variety[_subject(name)] > 1)

    return {name: splits for name, splits in named.items() if is_meant(name)}


def splits_of(folder: Path, files: Collection[Path]) -> dict[Path, Split]:
    """Of those files below the folder that have one. The name nearest to a file decides."""
    below: dict[PurePath, dict[str, list[PurePath]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        for step in _steps(folder, file):
            below[step.parent][step.name].append(file)
    meant = {parent / name: own for parent, names in below.items() for name, own in _meant_as_splits(names).items()}
    found = {}
    for file in files:
        if named := [(step.name, meant[step]) for step in _steps(folder, file) if step in meant]:
            found[file] = _decided(file, named)
    if len(found) < len(files) or Split.TRAINING in found.values():
        return found
    if len(set(found.values())) > 1:
        raise UserError(f"{folder} has files for validation and testing, and none for training. Name the files.")
    return {}  # The user has named a folder with one split.


def _steps(folder: Path, file: Path) -> list[PurePath]:
    """The file and its folders, from the nearest."""
    name = file.relative_to(folder)
    return [name, *name.parents[:-1]]


def _decided(file: Path, named: list[tuple[str, set[Split]]]) -> Split:
    """`dev-bot/train.jsonl` is for training. But `test` says nothing else, so `test/train.jsonl` may not be."""
    (_, splits), *farther = named
    if splits == {Split.TRAINING}:
        splits = splits.union(*(own for name, own in farther if len(own) == 1 and not _subject(name)))
    if len(splits) > 1:
        both = " and ".join(split.name.lower() for split in Split if split in splits)
        raise UserError(f"{file} is named for both {both}. Rename it, or name the files to train on, not their folder.")
    return next(iter(splits))
