"""Recognizing splits from file names."""

from pathlib import Path

import pytest

from distsyn.data.splits import list_data_files, reject_format_copies, select_split_files
from distsyn.errors import UserError


def select_files(names, split):
    paths = [f"/data/{name}" for name in names.split()]
    return " ".join(sorted(path.removeprefix("/data/") for path in select_split_files(Path("/data"), paths, split)))


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        ("SICK_train.txt SICK_trial.txt SICK_test_annotated.txt", "dev", "SICK_trial.txt"),
        ("SICK_train.txt SICK_trial.txt SICK_test_annotated.txt", "test", "SICK_test_annotated.txt"),
        ("train.part.tsv.gz dev.tsv.gz labels.txt", "train", "train.part.tsv.gz"),
        ("train-00000-of-00001.parquet validation-00000-of-00001.parquet", "dev", "validation-00000-of-00001.parquet"),
        ("wnut17train.conll emerging.dev.conll emerging.test.annotated", "test", "emerging.test.annotated"),
        ("train/clinical_trial.csv valid/a.csv", "train", "train/clinical_trial.csv"),
        ("corpus.train corpus.test", "test", "corpus.test"),
        ("development_set.txt development_set_answers.txt test_set.txt", "test", "test_set.txt"),
        ("dev.csv test.csv", "test", "test.csv"),
        ("notes.csv clinical_trial_notes.csv", "train", "clinical_trial_notes.csv notes.csv"),
        ("notes.csv blood_test_results.csv", "train", "blood_test_results.csv notes.csv"),
        ("test.csv", "train", "test.csv"),
    ],
)
def test_file_names_select_the_split(names, split, expected):
    assert select_files(names, split) == expected


@pytest.mark.parametrize(
    "name", ["clinical_trial_notes.csv", "blood_test_results.csv", "development_plans.csv", "drug_testing/a.csv"]
)
def test_split_keyword_used_as_a_topic_is_refused(name):
    with pytest.raises(UserError, match=name):
        select_files(f"train.csv {name}", "train")


@pytest.mark.parametrize("name", ["test.csv", "reviews_test.csv", "dev/a.csv"])
def test_held_out_file_among_training_files_is_refused(name):
    with pytest.raises(UserError, match=f"{name} is named as"):
        select_files(f"reviews.csv {name}", "train")


def test_missing_split_is_refused():
    with pytest.raises(UserError, match="no train split, only dev and test"):
        select_files("dev.csv test.csv", "train")


def test_linked_file_keeps_its_split_name(tmp_path):
    (tmp_path / "all.csv").write_text("text\na\n")
    (tmp_path / "train.csv").symlink_to("all.csv")
    assert list_data_files(tmp_path) == [str(tmp_path / "train.csv")]


def test_one_file_in_two_formats_is_refused(tmp_path):
    (tmp_path / "new.csv").write_text("text\na\n")
    (tmp_path / "new.jsonl").write_text('{"text": "a"}\n')
    with pytest.raises(UserError, match=r"new\.csv and .*new\.jsonl"):
        reject_format_copies(tmp_path, "test")
