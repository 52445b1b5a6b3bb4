"""`distsyn download` and `distsyn init`."""

import gzip
import hashlib

from distsyn.config.recipes import read_recipe
from distsyn.data.datasets import catalog
from tests.support import run_cli


def test_download_keeps_a_dataset_only_if_its_checksum_matches(tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_bytes(b"complete")
    dataset = catalog.HostedDataset(tmp_path.name, "Its licence.", {"a.txt": hashlib.sha256(b"complete").hexdigest()})
    monkeypatch.setattr(catalog, "HOST", tmp_path.parent.as_uri())
    monkeypatch.setitem(catalog.DATASETS, "local", dataset)
    assert run_cli("download", "local", "--out", tmp_path / "valid") == 0
    assert (tmp_path / "valid/local/a.txt").read_bytes() == b"complete"
    assert "Its licence." in capsys.readouterr().err

    (tmp_path / "a.txt").write_bytes(b"comp")
    assert run_cli("download", "local", "--out", tmp_path / "truncated") == 2
    assert not list((tmp_path / "truncated/local").iterdir())


def test_pinned_checksums_match_the_real_files(real_data):
    for dataset in catalog.DATASETS.values():
        for name, checksum in dataset.files.items():
            (path,) = real_data.glob(f"data/*/{name}*")
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            assert hashlib.sha256(content).hexdigest() == checksum


def test_recipes_that_init_copies_override_the_shipped_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_cli("init", ".") == 0
    assert run_cli("init", ".") == 2
    assert (tmp_path / "launch/pipeline.py").exists()
    assert (tmp_path / "slurm/pretrain.sh").exists()
    (tmp_path / "configs/pretrain/bert_small.yaml").write_text("seed: 7")
    assert read_recipe("pretrain/bert_small_plain") == {"seed": "7", "model": {"tree_weight": "0"}}
