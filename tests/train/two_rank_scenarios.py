"""Run as two ranks by test_gradient_reduction.py. Starting ranks is slow, so all scenarios share one launch."""

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from distsyn.console import configure_logging
from distsyn.train import gradient_reducer
from tests.train.helpers import RegressionModel, compute_step_gradients, create_trainer

RANK = int(os.environ["RANK"])


class AllReduceCall(NamedTuple):
    byte_count: int
    is_before_backward_end: bool


def record_step(run_directory, model, **config_fields):
    all_reduce_calls = []
    original_all_reduce = dist.all_reduce

    def record_all_reduce(tensor, **options):
        if tensor.dtype != torch.float64:  # The stop flags and the target count.
            all_reduce_calls.append(AllReduceCall(tensor.nbytes, model.layers[0].weight.grad is None))
        return original_all_reduce(tensor, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", record_all_reduce)
        gradients = compute_step_gradients(run_directory, model, **config_fields)
    return {
        "gradients": gradients,
        "byte_count": sum(call.byte_count for call in all_reduce_calls),
        "overlapped_count": sum(call.is_before_backward_end for call in all_reduce_calls),
    }


def build_model_that_runs_out_of_memory():
    """On rank 1 the backward pass fails at the first layer, after the other layers' gradients were sent."""

    def raise_for_large_batch(gradient):
        if RANK == 1 and len(gradient) > 11:
            raise torch.OutOfMemoryError("out of memory")

    def add_gradient_hook(layer, inputs, output):
        output.register_hook(raise_for_large_batch)

    model = RegressionModel()
    model.layers[0].register_forward_hook(add_gradient_hook)
    return model


def train_with_delay_on_rank_1(run_directory, delay_seconds):
    model = RegressionModel()
    model.register_forward_pre_hook(lambda *_: time.sleep(delay_seconds if RANK == 1 else 0))
    run_directory.mkdir(exist_ok=True)
    with create_trainer(run_directory, model, max_steps=1) as trainer:
        trainer.run_training(lambda: {"loss": 1.0}, "loss")


def run_scenarios(directory):
    configure_logging()
    gradient_reducer.BUCKET_ELEMENT_COUNT = 1100  # About one layer.
    results = {
        "fp32": record_step(directory, RegressionModel()),
        "bf16": record_step(directory, RegressionModel(), precision="bf16"),
        "accumulation": record_step(directory, RegressionModel(), micro_batch_size=5),
        "out_of_memory": record_step(directory, build_model_that_runs_out_of_memory()),
    }
    for zero_stage in (1, 2):
        model = RegressionModel()
        model.rare_offset.requires_grad = False  # ZeRO requires all ranks to use the same parameters.
        results[f"bf16_zero_{zero_stage}"] = record_step(directory, model, precision="bf16", zero_stage=zero_stage)
    torch.save(results, directory / f"rank-{RANK}.pt")
    train_with_delay_on_rank_1(directory / "slow", delay_seconds=0.5)
    os.environ["DISTSYN_TIMEOUT_SECONDS"] = "3"
    train_with_delay_on_rank_1(directory / "hang", delay_seconds=60)


if __name__ == "__main__":
    run_scenarios(Path(sys.argv[1]))
