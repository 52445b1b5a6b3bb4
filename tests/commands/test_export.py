from pathlib import Path

import pytest

from distsyn.sentence import Sentence
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY
from distsyn.storage.formats.shards import ShardDirectory, write_shard
from tests.support import run_cli


@pytest.fixture(autouse=True)
def shard_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards = ShardDirectory(Path("shards"))
    write_shard(shards.get_shard_path(0), [Sentence(["Go"], [0], [2], [], [0], ["root"], ["VERB"], ["go"], "id")])
    shards.write_final_manifest(1, {"identity": {}})


def test_dash_exports_shards_to_standard_output(capfd):
    assert run_cli("export", "shards", "--format", "triples", "--out", "-") == 0
    assert capfd.readouterr().out == "Go\troot\tROOT\n\n"
    assert not Path("-").exists()


@pytest.mark.parametrize(
    "command",
    [
        ["export", ENGLISH_PARSER_DIRECTORY, "--format", "half", "--out", "-"],
        ["report", "shards", "--out", "-"],
        ["init", "-"],
    ],
)
def test_dash_is_rejected_as_an_output_directory(command, capfd):
    assert run_cli(*command) == 2
    assert "standard output" in capfd.readouterr().err
    assert not Path("-").exists()


@pytest.mark.parametrize("command", [["export", "shards", "--format", "conllu", "--out", "launch"], ["init", "."]])
def test_broken_symbolic_link_is_not_replaced(command):
    Path("launch").symlink_to("unmounted")
    assert run_cli(*command) == 2
    assert Path("launch").is_symlink()
    assert sorted(path.name for path in Path().iterdir()) == ["launch", "shards"]
