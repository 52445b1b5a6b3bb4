"""Two gloo ranks: overlapped reduction, its dtype, step time per rank, and hang detection."""

import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from tests.support import PROJECT_ROOT
from tests.train.helpers import RegressionModel, compute_step_gradients, read_metrics

pytestmark = pytest.mark.slow

LAUNCHER_SCRIPT = """
import sys
from distsyn.distributed.local_launcher import run_local_ranks
sys.exit(run_local_ranks([sys.executable, "-m", "tests.train.two_rank_scenarios", sys.argv[1]], 2))
"""


class Launch(NamedTuple):
    directory: Path
    exit_code: int
    stderr: str
    results_by_rank: list[dict]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-ranks")
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, directory]
    process = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, timeout=300)
    assert (directory / "rank-1.pt").exists(), process.stderr
    results_by_rank = [torch.load(directory / f"rank-{rank}.pt") for rank in range(2)]
    return Launch(directory, process.returncode, process.stderr, results_by_rank)


@pytest.mark.parametrize("scenario", ["fp32", "accumulation", "out_of_memory"])
def test_fp32_gradients_match_one_rank_with_a_parameter_that_one_rank_does_not_use(tmp_path, launch, scenario):
    expected = compute_step_gradients(tmp_path, RegressionModel())
    first_gradients, second_gradients = (results[scenario]["gradients"] for results in launch.results_by_rank)
    assert expected["rare_offset"] > 0
    assert_close(first_gradients, expected, atol=1e-6, rtol=1e-5)
    assert_close(first_gradients, second_gradients, atol=0, rtol=0)


@pytest.mark.parametrize("scenario", ["bf16", "bf16_zero_1", "bf16_zero_2"])
def test_bf16_gradients_match_one_rank_within_bf16_rounding(tmp_path, launch, scenario):
    expected = compute_step_gradients(tmp_path, RegressionModel(), precision="bf16")
    for name, gradient in launch.results_by_rank[0][scenario]["gradients"].items():
        assert (gradient - expected[name]).norm() < 2 * torch.finfo(torch.bfloat16).eps * expected[name].norm(), name


def test_each_gradient_is_sent_once_and_bf16_sends_half_the_bytes(launch):
    fp32_bytes = sum(parameter.nbytes for parameter in RegressionModel().parameters())
    for results in launch.results_by_rank:
        for scenario in ("fp32", "accumulation", "out_of_memory"):
            assert results[scenario]["byte_count"] == fp32_bytes
        assert results["bf16"]["byte_count"] == fp32_bytes / 2


def test_reduction_starts_before_the_backward_pass_ends(launch):
    assert all(results["fp32"]["overlapped_count"] >= 2 for results in launch.results_by_rank)


def test_only_the_rank_that_ran_out_of_memory_retries(launch):
    assert "Rank 1 ran out of memory with a micro-batch size of 16. Retrying with 11" in launch.stderr
    assert "Rank 0 ran out of memory" not in launch.stderr


def test_step_times_identify_a_slow_rank(launch):
    (metrics,) = read_metrics(launch.directory / "slow")
    assert metrics["rank_step_seconds/0"] < 0.5 < metrics["rank_step_seconds/1"]
    assert "slowest rank 1" in launch.stderr


def test_hang_ends_the_job_and_names_the_missing_rank(launch):
    assert launch.exit_code == 1
    assert f"rank 0 waited 3 s for rank 1 on {socket.gethostname()}." in launch.stderr
