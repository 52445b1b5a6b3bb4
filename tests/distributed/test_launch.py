"""Starting runs on one machine, and the validation that precedes submission to SLURM."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from distsyn.distributed.local_launcher import run_local_ranks
from distsyn.distributed.signals import STOPPED_EXIT_CODE
from distsyn.stages.job_status import list_job_statuses
from tests.support import DISTSYN, PROJECT_ROOT, read_json_records, run_cli, run_subprocess

TIMEOUT_SECONDS = 240


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_training_runs_without_compiler_other_programs_or_home_directory(tmp_path, pretrain):
    environment = {
        "PATH": str(tmp_path / "absent"),
        "HOME": "/proc/nowhere",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    launcher = [sys.executable, PROJECT_ROOT / "launch/pretrain.py"]
    run_subprocess(*launcher, *pretrain[1:], "train.max_steps=2", env=environment, cwd=tmp_path)
    assert read_json_records(tmp_path / "runs/bert_tiny/metrics.jsonl")[-1]["step"] == 2


@pytest.mark.parametrize("stage_name", ["pretrain", "prepare"])
@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model.init=nobody/absent-model", "distsyn download nobody/absent-model"),
        ("train.max_step=5", "Did you mean 'max_steps'"),
        ("cluster.node=2", "Did you mean 'nodes'"),
        ("data.train=absent.txt", "absent.txt does not exist"),
    ],
)
def test_invalid_job_is_refused_before_submission(
    tmp_path, pretrain, stage_name, override, expected_message, monkeypatch, capsys
):
    monkeypatch.setenv("PATH", "")  # Without a configuration, SLURM's clients query DNS for a cluster.
    assert run_cli(stage_name, *pretrain[1:], override, "--cluster", "cluster/default", "--out", tmp_path / "run") == 2
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_allocated_gpus_that_torch_cannot_use_are_an_error(tmp_path, pretrain, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run_cli(*pretrain, "device=auto", "--out", tmp_path) == 2
    assert "device=cpu" in capsys.readouterr().err


@pytest.mark.slow
def test_one_failing_rank_terminates_the_others():
    code = "import os, sys, time; sys.exit(3) if os.environ['RANK'] == '1' else time.sleep(1000)"
    assert run_local_ranks([sys.executable, "-c", code], 2) == 3


@pytest.mark.slow
def test_local_ranks_save_on_ctrl_c_and_exit_with_their_launcher(tmp_path, pretrain):
    command = [DISTSYN, *pretrain, "train.max_steps=1000000", "--ranks", "2", "--out", tmp_path]
    log_path = tmp_path / "train.log"
    with subprocess.Popen(command) as launcher:
        try:
            wait_until(lambda: log_path.exists() and "step 10/" in log_path.read_text())
            assert list_job_statuses(tmp_path)[0].state == "running"
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(TIMEOUT_SECONDS) == STOPPED_EXIT_CODE
        finally:
            launcher.kill()
    (status,) = list_job_statuses(tmp_path)
    assert status.state == "stopped"
    assert status.progress.endswith("/1000000")

    with subprocess.Popen(command) as launcher:
        try:
            wait_until(lambda: "Resuming from step" in log_path.read_text())
            rank_processes = psutil.Process(launcher.pid).children()
        finally:
            launcher.kill()
    assert len(rank_processes) == 2
    wait_until(lambda: all(map(has_exited, rank_processes)))
