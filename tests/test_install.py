"""An installed distsyn needs nothing from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import PROJECT_ROOT, run_subprocess

pytestmark = pytest.mark.slow

PIP_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]


def install_distsyn(environment_directory, target):
    """Create an environment that borrows this one's dependencies, but not its editable distsyn, and install there."""
    run_subprocess(sys.executable, "-m", "venv", "--without-pip", environment_directory)
    (site_directory,) = environment_directory.glob("lib/*/site-packages")
    (site_directory / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python_path = environment_directory / "bin/python"
    run_subprocess(python_path, "-m", "pip", "install", *PIP_OPTIONS, "--no-compile", "--ignore-installed", target)
    assert not (site_directory / "launch").exists()
    assert (site_directory / "distsyn/shipped/slurm/pretrain.sh").exists()
    module_path = run_subprocess(
        python_path, "-c", "import distsyn; print(distsyn.__file__)", cwd=environment_directory
    )
    assert module_path.startswith(str(site_directory))


@pytest.fixture
def work_directory(tmp_path, monkeypatch):
    """An empty working directory, with the programs of `tmp_path / "env"` first on PATH."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", f"{tmp_path / 'env/bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path / "work"


def test_the_tutorial_runs_from_a_wheel(tmp_path, work_directory):
    run_subprocess(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", tmp_path, PROJECT_ROOT)
    install_distsyn(tmp_path / "env", next(tmp_path.glob("*.whl")))
    code_blocks = re.findall(r"(?s)```\w+\n(.*?)```", (PROJECT_ROOT / "docs/tutorial.md").read_text())
    train_script, python_script, plugin_source, plugin_script = code_blocks
    (work_directory / "heads.py").write_text(plugin_source)
    assert json.loads(run_subprocess("bash", "-ec", train_script))["prediction"] == "good"
    assert [line.split()[0] for line in run_subprocess("python", "-c", python_script).splitlines()] == ["bad", "good"]
    assert json.loads(run_subprocess("bash", "-ec", f"distsyn init .\n{plugin_script}"))["id"] == "1"
    assert "Usage: distsyn pipeline" in run_subprocess("python", "launch/pipeline.py", "--help")


def test_every_stage_runs_from_a_git_url(tmp_path, work_directory, text_file, relations):
    install_distsyn(tmp_path / "env", f"git+file://{PROJECT_ROOT}")
    run_subprocess("distsyn", "parse", text_file, "workers=1", "--out", "shards")
    run_subprocess(
        "distsyn", "pretrain", "pretrain/bert_tiny", "data.train=shards", "train.max_steps=2", "--out", "bert"
    )
    overrides = [f"data.train={relations['train']}", "train.epochs=1", "embedder={kind: transformer, model: bert}"]
    run_subprocess("distsyn", "finetune", "finetune/relation_tiny", *overrides, "--out", "dse")
    assert json.loads((work_directory / "dse/results.json").read_text())["dev"]["examples"] == 4
    run_subprocess("distsyn", "report", "dse", "--out", "report")  # Its templates are package data.


def test_building_under_another_python_version_fails_with_the_remedy(tmp_path):
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(PROJECT_ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    command = [sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", tmp_path, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert "uv venv --python 3.99" in result.stdout + result.stderr
