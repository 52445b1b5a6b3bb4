import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from distsyn.errors import UserError
from distsyn.storage.atomic import create_output_directory, create_output_file, create_temporary_directory
from distsyn.storage.cache import build_cache_directory, clean_cache
from distsyn.storage.output_paths import check_output_path
from distsyn.storage.temporaries import REMOTE_IDLE_TIMEOUT_SECONDS, delete_stale_temporaries

BLOCKED_BUILD_SCRIPT = """
import pathlib, sys
from distsyn.storage.cache import build_cache_directory
build_cache_directory(pathlib.Path(sys.argv[1]), lambda directory: (print(flush=True), input()))
"""


def create_idle_directory(path, idle_seconds):
    path.mkdir()
    os.utime(path, (time.time() - idle_seconds,) * 2)
    return path


@pytest.mark.parametrize("create_path", [create_output_directory, create_output_file, create_temporary_directory])
def test_failure_leaves_no_temporary(create_path, tmp_path):
    target_path = tmp_path if create_path is create_temporary_directory else tmp_path / "output"
    with pytest.raises(ZeroDivisionError), create_path(target_path) as temporary_path:
        temporary_path.touch()
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_temporary_is_kept_while_its_process_runs_and_deleted_after_a_kill(tmp_path):
    entry_directory = tmp_path / "tokens" / "entry"
    command = [sys.executable, "-c", BLOCKED_BUILD_SCRIPT, entry_directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        build_cache_directory(entry_directory, lambda directory: None)
        assert len(list(tmp_path.glob("*/.*.partial"))) == 1
        process.kill()
    clean_cache(tmp_path)
    assert list(tmp_path.glob("*/*")) == [entry_directory]


def test_temporary_of_another_host_is_deleted_only_when_idle(tmp_path):
    idle_seconds = REMOTE_IDLE_TIMEOUT_SECONDS + 60
    create_idle_directory(tmp_path / ".idle.00000000-1-0123abcd.partial", idle_seconds)
    active_directory = tmp_path / ".active.00000000-1-0123abcd.partial"
    active_directory.mkdir()
    (active_directory / "tokens.bin").touch()
    os.utime(active_directory, (0, 0))
    delete_stale_temporaries(tmp_path)
    assert list(tmp_path.iterdir()) == [active_directory]


def test_only_distsyn_temporary_names_are_deleted(tmp_path):
    user_names = {".thesis.partial", ".thesis.20240101.partial", ".model.partial"}
    for name in [*user_names, ".model.0123abcd.partial", ".0123456789abcdef.0123abcd.partial"]:
        create_idle_directory(tmp_path / name, 2 * REMOTE_IDLE_TIMEOUT_SECONDS)
    delete_stale_temporaries(tmp_path, locked_names=["model"])
    assert {path.name for path in tmp_path.iterdir()} == user_names


@pytest.mark.parametrize("create_path", [create_output_directory, create_output_file])
def test_existing_output_is_not_replaced(create_path, tmp_path):
    (tmp_path / "file").write_text("user text")
    (tmp_path / "link").symlink_to("file")
    for path in (tmp_path, tmp_path / "file", tmp_path / "link"):
        with pytest.raises(UserError, match="exists"), create_path(path):
            pass
    assert (tmp_path / "link").read_text() == "user text"


def test_output_directory_is_written_through_a_link_to_an_empty_directory(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to("scratch")
    with create_output_directory(tmp_path / "link") as directory:
        (directory / "file").touch()
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "scratch" / "file").exists()


@pytest.mark.parametrize(
    ("output_name", "input_name", "message"),
    [
        ("-", "data", "standard output"),
        ("data/run", "data", "is inside data.train"),
        ("link/run", "data", "is inside data.train"),
        ("data", "link", "is inside data.train"),
        ("data/run", "data/*", "is inside data.train"),
        ("data", "data/train.csv", "is inside --out"),
        ("data/run", "data/*.csv", None),
        ("data/run", "data/train.csv", None),
        ("data2", "data", None),
    ],
)
def test_output_must_not_overlap_an_input(output_name, input_name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/train.csv").touch()
    Path("link").symlink_to("data")
    inputs = {"data.train": [Path(input_name)], "data.dev": None}
    if message:
        with pytest.raises(UserError, match=message):
            check_output_path(Path(output_name), inputs)
    else:
        check_output_path(Path(output_name), inputs)
