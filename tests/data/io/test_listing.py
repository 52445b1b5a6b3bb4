"""Each file is listed once, and none is skipped."""

import bz2
import gzip

import pytest

from distsyn.data.io.listing import find_shared_files, list_files
from distsyn.errors import UserError


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def list_names(root, *names, **options):
    return [str(file.relative_to(root)) for file in list_files(*(root / name for name in names), **options)]


def test_linked_directories_are_followed(tmp_path):
    write_files(tmp_path, "data/a.csv", "disk/b.csv")
    (tmp_path / "data/more").symlink_to("../disk")
    for name in ("data", "data/**/*.csv", "data/*"):
        assert list_names(tmp_path, name) == ["data/a.csv", "data/more/b.csv"]


@pytest.mark.parametrize("name", ["data", "data/**", "data/**/*.txt"])
def test_link_loops_add_no_files(tmp_path, name):
    write_files(tmp_path, "data/a/1.txt", "data/b/2.txt", "outside.txt")
    for link, target in {"a/self": ".", "a/b": "../b", "b/a": "../a", "b/root": "..", "up": ".."}.items():
        (tmp_path / "data" / link).symlink_to(target)
    assert list_names(tmp_path, name) == ["data/a/1.txt", "data/b/2.txt"]


def test_a_file_with_several_names_is_listed_under_its_own(tmp_path):
    write_files(tmp_path, "v2/b.txt")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2/a.txt").symlink_to("b.txt")
    (tmp_path / "v2/c.txt").hardlink_to(tmp_path / "v2/b.txt")
    for names in ([""], ["*/*.txt"], ["v2", "v2/b.txt", "v2/../v2", "**/*.txt"]):
        assert list_names(tmp_path, *names) == ["v2/b.txt"]
    assert list_names(tmp_path, "", is_preferred=lambda file: "latest" in file.parts) == ["latest/a.txt"]


def test_a_broken_link_is_named(tmp_path):
    write_files(tmp_path, "a.txt")
    (tmp_path / "more").symlink_to("unmounted")
    with pytest.raises(UserError, match="more is a broken symbolic link to unmounted"):
        list_files(tmp_path)


def test_hidden_backup_and_metadata_files_are_skipped(tmp_path):
    write_files(tmp_path, "a.csv", "a.csv~", "~$a.csv", ".git/b", "__MACOSX/a.csv", "dataset_dict.json", "state.json")
    write_files(tmp_path, "train/data.arrow", "train/state.json", "train/dataset_info.json")
    assert list_names(tmp_path, "") == ["a.csv", "state.json", "train/data.arrow"]


def test_a_compressed_copy_is_skipped_but_other_content_is_not(tmp_path):
    content = b"text\none\ntwo\nthree\n"
    (tmp_path / "a.csv").write_bytes(content)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content))
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(content))
    assert list_names(tmp_path, "") == ["a.csv"]
    assert list_names(tmp_path, "*.csv.*") == ["a.csv.bz2"]

    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\nfour\nfive\n"))
    assert list_names(tmp_path, "") == ["a.csv", "a.csv.gz"]

    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content + b"four\n"))
    with pytest.raises(UserError, match=r"a\.csv and .*a\.csv\.gz are different versions"):
        list_files(tmp_path)


def test_excluded_files_are_matched_through_links_and_compression(tmp_path):
    write_files(tmp_path, "corpus/main.txt", "corpus/dev.txt")
    (tmp_path / "corpus/dev.txt.gz").write_bytes(gzip.compress(b"corpus/dev.txt"))
    (tmp_path / "link.txt").symlink_to("corpus/dev.txt")
    for dev_path in (tmp_path / "link.txt", tmp_path / "corpus/dev.txt.gz"):
        assert list_names(tmp_path, "corpus", exclude=[dev_path]) == ["corpus/main.txt"]
        assert find_shared_files(tmp_path / "corpus", dev_path) == [tmp_path / "corpus/dev.txt"]


def test_missing_and_empty_paths_are_errors(tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in {"absent": "does not exist", "*.csv": "does not exist", "e*": "contains no files"}.items():
        with pytest.raises(UserError, match=message):
            list_files(tmp_path / name)
