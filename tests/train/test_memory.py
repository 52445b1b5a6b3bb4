"""Out-of-memory errors, raised here by the model. test_gpu.py exhausts real GPU memory."""

import pytest
import torch
from torch.testing import assert_close

from distsyn.errors import UserError
from distsyn.train.config import TrainConfig
from distsyn.train.memory import is_out_of_memory_error, reduce_micro_batch_size, run_with_batch_splitting
from tests.train.helpers import RegressionModel, compute_step_gradients, create_trainer


def build_limited_model(max_batch_size):
    def check_batch_size(model, inputs):
        if inputs[0].targets > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    model = RegressionModel()
    model.register_forward_pre_hook(check_batch_size)
    return model


def test_step_is_retried_with_the_largest_micro_batch_that_fits(tmp_path):
    expected = compute_step_gradients(tmp_path, RegressionModel())
    assert_close(compute_step_gradients(tmp_path, build_limited_model(30)), expected, atol=1e-6, rtol=1e-5)
    with create_trainer(tmp_path, build_limited_model(30)) as trainer:
        trainer.train_step()
        trainer.train_step()
    assert trainer.micro_batch_size == 22
    assert trainer.meter.collect_totals({})["targets"] == 128


@pytest.mark.parametrize(
    ("max_batch_size", "zero_stage", "remedy"),
    [(0, 0, "activation_checkpointing"), (30, 1, "train.micro_batch_size=32")],
)
def test_error_names_a_setting_if_no_retry_is_possible(tmp_path, max_batch_size, zero_stage, remedy):
    with pytest.raises(UserError, match=remedy):
        compute_step_gradients(tmp_path, build_limited_model(max_batch_size), zero_stage=zero_stage)


@pytest.mark.parametrize("local_batch_size", [2, 7, 4096])
def test_micro_batch_size_reaches_one_in_few_retries(local_batch_size):
    sizes = [local_batch_size]
    while sizes[-1] > 1:
        sizes.append(reduce_micro_batch_size(sizes[-1], local_batch_size))
    assert sizes == sorted(set(sizes), reverse=True)
    assert sizes[-1] == 1
    assert len(sizes) < 35


def test_cpu_micro_batch_size_applies_only_where_no_retry_is_possible():
    config = TrainConfig(batch_size=256, cpu_micro_batch_size=32)
    assert config.get_max_micro_batch_size(2, "cpu") == 32
    assert config.get_max_micro_batch_size(2, "cuda") == 128
    assert config.model_copy(update={"zero_stage": 1}).get_max_micro_batch_size(2, "cuda") == 32
    assert config.model_copy(update={"micro_batch_size": 64}).get_max_micro_batch_size(2, "cpu") == 64


def test_evaluation_batch_is_split_until_it_fits():
    def evaluate_batch(items):
        if len(items) > 2 or "oversized" in items:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return list(items)

    assert run_with_batch_splitting(evaluate_batch, range(7)) == [[0], [1, 2], [3, 4], [5, 6]]
    with pytest.raises(UserError, match="Out of memory while evaluating a single example"):
        run_with_batch_splitting(evaluate_batch, ["short", "oversized"])


def test_only_allocation_failures_are_out_of_memory_errors():
    with pytest.raises(RuntimeError) as allocation_failure:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory_error(allocation_failure.value)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run_with_batch_splitting(lambda items: torch.ones(2, 3) @ torch.ones(2, 3), range(4))
