"""Device selection, rank discovery and process-wide side effects."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from distsyn.distributed import context
from distsyn.distributed.rank_environment import RankInfo, get_rank_info
from distsyn.errors import UserError


def test_slurm_task_selects_its_gpu_with_and_without_gpu_binding():
    assert context.select_device(gpu_count=8, local_rank=5, is_slurm_task=True) == torch.device("cuda", 5)
    assert context.select_device(gpu_count=1, local_rank=5, is_slurm_task=True) == torch.device("cuda", 0)
    with pytest.raises(UserError, match="more ranks than its 1 GPUs"):
        context.select_device(gpu_count=1, local_rank=1, is_slurm_task=False)


def check_gpus_on_all_ranks(gpu_uuids):
    store = dist.HashStore()
    with ThreadPoolExecutor(len(gpu_uuids)) as executor:
        futures = [
            executor.submit(context.check_gpus_are_distinct, store, rank, len(gpu_uuids), gpu_uuid)
            for rank, gpu_uuid in enumerate(gpu_uuids)
        ]
    return [future.exception() for future in futures]


def test_all_ranks_reject_a_shared_gpu():
    assert check_gpus_on_all_ranks(["a", "b", "c"]) == [None] * 3
    for error in check_gpus_on_all_ranks(["a", "b", "a"]):
        assert isinstance(error, UserError)
        assert "Ranks 0, 2 all selected GPU a" in str(error)


@pytest.mark.parametrize(
    ("has_pty", "rank", "task_leads_process_group", "expected_world_size"),
    [
        pytest.param(True, 0, False, 1, id="typed-in-pty-shell"),
        pytest.param(True, 0, True, 4, id="started-by-srun-pty"),
        pytest.param(True, 3, False, 4, id="task-without-the-terminal"),
        pytest.param(False, 0, False, 4, id="started-by-srun"),
    ],
)
def test_only_a_command_typed_in_an_srun_shell_runs_as_one_rank(
    monkeypatch, has_pty, rank, task_leads_process_group, expected_world_size
):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("SLURM_PTY_PORT", raising=False)
    if has_pty:
        monkeypatch.setenv("SLURM_PTY_PORT", "40000")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", str(rank))
    monkeypatch.setenv("SLURM_LOCALID", str(rank))
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpgrp() if task_leads_process_group else os.getpgrp() + 1))
    assert get_rank_info() == RankInfo(rank, expected_world_size, rank)


def test_single_process_context_does_not_configure_the_allocator(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *arguments: pytest.fail("libc was loaded to call mallopt"))
    assert context.create_single_process_context("cpu").world_size == 1


@pytest.mark.parametrize("value", ["10m", "0", "-1", "inf", ""])
def test_invalid_timeout_is_rejected(monkeypatch, value):
    monkeypatch.setenv("DISTSYN_TIMEOUT_SECONDS", value)
    with pytest.raises(UserError, match="DISTSYN_TIMEOUT_SECONDS"), context.join_process_group("cpu"):
        pass
