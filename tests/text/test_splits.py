"""Which files of a folder are trained, held out or passed over."""

import pytest

from cm6.errors import UserError
from cm6.text.records import Files

# The files for training, for validation and passed over.
FOLDERS = [
    ("training_data/train.jsonl", "training_data/validation.jsonl", "training_data/test.jsonl"),
    ("dev-bot/train.jsonl", "", ""),
    ("dev-bot/train.jsonl shop-bot/train.jsonl", "shop-bot/dev.jsonl", "dev-bot/test.jsonl"),
    ("dev-bot/a.jsonl shop-bot/a.jsonl", "", ""),
    ("train_test_split/train.jsonl", "", "train_test_split/test.jsonl"),
    ("train/train.jsonl", "train/val.jsonl", ""),
    ("train/a.jsonl", "eval/dev.jsonl", "eval/test.jsonl"),
    ("training_data_train.jsonl", "training_data_val.jsonl", "training_data_test.jsonl"),
    ("a.jsonl b.jsonl c.jsonl", "validation-00000-of-00001.jsonl", "test.jsonl.gz"),
    ("chat.jsonl code.jsonl sums.jsonl", "", "sums_test.jsonl"),
    ("trainData.csv", "VALSET.csv", "holdout.csv testing.csv"),
    ("train/a-test.txt train/kato.txt train/mira.txt", "", "test/lu.txt test/sen.txt test/the-last-train.txt"),
    ("a-test.txt kato.txt mira.txt sen.txt the-last-train.txt", "", ""),
    ("api.md dev/setup.md index.md install.md more.md testing.md training.md", "", ""),
    ("test.jsonl", "", ""),
]


def folder_with(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(("training", "validation", "testing"), FOLDERS)
def test_the_name_nearest_to_a_file_decides(tmp_path, training, validation, testing):
    files = Files([folder_with(tmp_path / "test", f"{training} {validation} {testing}")], splits=True)
    assert [name for index, name in enumerate(files.names) if index not in files.held_out] == training.split()
    assert [files.names[index] for index in sorted(files.held_out)] == validation.split()
    assert files.passed_over == testing.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.jsonl train_val.jsonl", "train_val.jsonl is named for both training and validation"),
        ("train/a.jsonl test/train-00000.jsonl", "train-00000.jsonl is named for both training and testing"),
        ("train.jsonl dev-test/a.jsonl", "a.jsonl is named for both validation and testing"),
        ("val.jsonl test.jsonl", "none for training"),
    ],
)
def test_a_conflict_is_refused_but_not_by_eval_which_reads_every_file(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        Files([folder_with(tmp_path, names)], splits=True)
    assert sorted(Files([tmp_path]).names) == sorted(names.split())


def test_what_the_user_names_is_trained_and_in_doubt_if_its_name_says_otherwise(tmp_path):
    folder_with(tmp_path, "train.jsonl test.jsonl dev/a.jsonl dev-bot/train.jsonl")
    files = Files([tmp_path / name for name in ("train.jsonl", "test.jsonl", "dev", "dev-bot")], splits=True)
    assert (len(files.paths), files.held_out, files.doubtful) == (4, set(), {1, 2})
