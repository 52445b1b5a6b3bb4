"""The cluster file and the environment of submitted jobs, as far as they can be tested without SLURM."""

import os
import signal
from pathlib import Path

import pytest
from submitit.slurm.slurm import SlurmJobEnvironment

from distsyn.config.recipes import load_config
from distsyn.distributed import signals
from distsyn.distributed.cluster_config import ClusterConfig
from distsyn.distributed.restarts import MAX_IDLE_RESTARTS, RESTART_RECORD_FILENAME, check_restart_progress
from distsyn.distributed.submission import UNBIND_GPUS_COMMAND, hide_enclosing_job, render_sbatch_script
from distsyn.errors import UserError
from tests.support import PROJECT_ROOT


def render_headers(*overrides):
    cluster = load_config(ClusterConfig, "cluster/default", overrides)
    script = render_sbatch_script(cluster, "job", Path("/logs"), command_count=1)
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


@pytest.mark.parametrize(
    ("overrides", "expected_headers", "absent_option"),
    [
        (["gpus_per_node=a100:4"], ["--gpus-per-node=a100:4", "--ntasks-per-node=4"], "--gres"),
        (["gpus_per_node=0"], ["--ntasks-per-node=1"], "--gpus"),
        (["sbatch.gres=gpu:a100:4"], ["--gres=gpu:a100:4", "--ntasks-per-node=4"], "--gpus"),
        (["sbatch.gres=gpu:2,tmp:10G", "gpus_per_node=0"], ["--ntasks-per-node=2"], "--gpus"),
        (["sbatch.gres=gpu:v100"], ["--ntasks-per-node=1"], "--gpus"),
        (["sbatch.gres=tmp:10G"], ["--gres=tmp:10G", "--gpus-per-node=1"], "--mem"),
        (["sbatch.gpus-per-task=1", "tasks_per_node=2"], ["--gpus-per-task=1"], "--gpus-per-node"),
        (["sbatch.mem-per-gpu=8G", "mem=64G"], ["--mem-per-gpu=8G"], "--mem="),
        (["sbatch.cpus_per_gpu=6"], ["--cpus-per-gpu=6"], "--cpus-per-task"),
        (["sbatch={exclusive: true, contiguous: , hold: false}"], ["--exclusive", "--contiguous"], "--hold"),
        (["sbatch={--exclusive: user, no-requeue: true}"], ["--exclusive=user", "--no-requeue"], "--requeue"),
        (["sbatch.time=10"], ["--time=10"], "--time=04"),
    ],
)
def test_cluster_file_gives_sbatch_headers_without_conflicts(overrides, expected_headers, absent_option):
    headers = render_headers(*overrides)
    assert set(expected_headers) <= set(headers)
    assert not [header for header in headers if header.startswith(absent_option)]
    assert len({header.partition("=")[0] for header in headers}) == len(headers)


@pytest.mark.parametrize("override", ["gpus_per_node=a100", "gpus_per_node=-1", "sbatch.comment=two\nlines"])
def test_invalid_cluster_value_is_refused(override):
    with pytest.raises(UserError):
        render_headers(override)


def test_stage_changes_keep_the_gpu_type_and_replace_the_memory_option():
    site = load_config(ClusterConfig, "cluster/default", ["gpus_per_node=a100:4", "sbatch.mem-per-cpu=2G"])
    options = site.apply_changes({"gpus_per_node": "8", "mem": "64G"}, "stage").get_sbatch_options()
    assert (options["gpus-per-node"], options["mem"]) == ("a100:8", "64G")
    assert "mem-per-cpu" not in options


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_training_scripts_unbind_gpus_as_submitit_jobs_do(name):
    assert UNBIND_GPUS_COMMAND in (PROJECT_ROOT / f"slurm/{name}.sh").read_text().splitlines()


def test_submission_hides_the_enclosing_job_but_not_the_clients_configuration(monkeypatch):
    job_variables = {"SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "SLURM_RESTART_COUNT", "RANK", "DISTSYN_RENDEZVOUS"}
    client_variables = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    for name in job_variables | client_variables:
        monkeypatch.setenv(name, "1")
    with hide_enclosing_job():
        assert job_variables.isdisjoint(os.environ)
        assert client_variables.issubset(os.environ)
    assert job_variables.issubset(os.environ)


def test_no_signal_handler_of_submitit_remains_in_a_job(monkeypatch):
    def list_submitit_signals():
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        return [number for number, handler in handlers.items() if "submitit" in getattr(handler, "__module__", "")]

    def check_handlers(arguments):
        assert list_submitit_signals() == []
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    SlurmJobEnvironment()._handle_signals(paths=None, submission=None)
    assert list_submitit_signals()
    signals.run_without_submitit_handlers(check_handlers, [])
    assert signals.get_stop_flags() == signals.StopFlags(requeue_requested=True, termination_requested=False)


def test_only_consecutive_restarts_without_saved_work_fail_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    for saved_work_count in [0] * MAX_IDLE_RESTARTS + [1] * MAX_IDLE_RESTARTS:
        check_restart_progress(tmp_path, saved_work_count)
    with pytest.raises(UserError, match="without saving any progress"):
        check_restart_progress(tmp_path, 1)


def test_restart_record_does_not_overwrite_a_users_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    (tmp_path / RESTART_RECORD_FILENAME).write_text("[1]")
    with pytest.raises(UserError, match="would be overwritten"):
        check_restart_progress(tmp_path, 0)
