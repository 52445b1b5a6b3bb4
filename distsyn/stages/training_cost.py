"""Estimates the time, disk space and GPU memory of a training run from a few seconds of real training steps."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distsyn.distributed.context import DistributedContext
from distsyn.stages.base import STARTUP_SECONDS, CostEstimate, measure_directory_size
from distsyn.stages.training_run import RunConfig
from distsyn.storage.atomic import create_temporary_directory
from distsyn.train.throughput import measure_seconds, read_synchronized_clock
from distsyn.train.trainer import Trainer, TrainingDataset

SAMPLE_EXAMPLE_COUNT = 200  # Examples on which to time evaluation.
TRIAL_SECONDS = 10
LOG_BYTES_PER_ENTRY = 1000
BYTES_PER_FROZEN_PARAMETER = 6  # An fp32 weight and its bf16 copy.
BYTES_PER_TRAINED_PARAMETER = 18  # Also an fp32 gradient and AdamW's two moments.
FILES_PER_RUN = 16
FILES_PER_CHECKPOINT = 3


class EvaluationSeconds(NamedTuple):
    """The predicted duration of one evaluation of each split."""

    dev: float
    test: float


def estimate_training_cost(
    model: nn.Module,
    examples: TrainingDataset,
    config: RunConfig,
    distributed: DistributedContext,
    time_evaluation: Callable[[Trainer], EvaluationSeconds],
) -> CostEstimate:
    """Estimate the cost of a run on one rank, with filled caches and without early stopping.

    On a GPU, peak memory is measured. On a CPU, it is the parameter state plus the activations of a whole batch.

    Args:
        model: The untrained model. The trial updates its parameters.
        examples: The training set.
        config: The run's config.
        distributed: The single-process context in which to run the trial.
        time_evaluation: Predicts the duration of evaluation, typically from `SAMPLE_EXAMPLE_COUNT` examples.
    """
    device = distributed.device
    start_time = time.perf_counter()
    with (
        create_temporary_directory() as directory,
        closing(Trainer(model, examples, config.train, config.seed, directory, distributed)) as trainer,
    ):
        if device.type == "cuda":
            trainer.train_step()
        else:
            activation_bytes = _measure_activation_bytes(trainer, model)
        setup_seconds = read_synchronized_clock(device) - start_time
        step_seconds = _measure_step_seconds(trainer, getattr(examples, "warmup_steps", 0), device)
        evaluation_seconds = time_evaluation(trainer)
        save_seconds = measure_seconds(
            lambda: trainer.checkpoints.save_checkpoint(model, trainer.engine.gather_optimizer_state(), trainer.state),
            device,
        )
        checkpoint_bytes = measure_directory_size(directory)

    evaluation_count = math.ceil(trainer.total_steps / trainer.evaluation_interval)
    total_seconds = STARTUP_SECONDS + setup_seconds + step_seconds * trainer.total_steps
    total_seconds += (evaluation_seconds.dev + save_seconds) * evaluation_count + evaluation_seconds.test

    checkpoint_count = _count_retained_checkpoints(config, trainer.total_steps, evaluation_count, total_seconds)
    output_bytes = checkpoint_count * checkpoint_bytes
    output_bytes += LOG_BYTES_PER_ENTRY * trainer.total_steps // config.train.log_every_steps
    if config.keep != "results":
        output_bytes += sum(parameter.nbytes for parameter in model.parameters())
    file_count = FILES_PER_RUN + FILES_PER_CHECKPOINT * checkpoint_count
    if device.type == "cuda":
        peak_gpu_bytes = torch.cuda.max_memory_reserved(device)
    else:
        peak_gpu_bytes = _estimate_parameter_state_bytes(model) + activation_bytes
    return CostEstimate(total_seconds, output_bytes, file_count, peak_gpu_bytes)


def _measure_activation_bytes(trainer: Trainer, model: nn.Module) -> int:
    """Run one optimizer step, and return the size of the tensors that its forward passes save for backward."""
    parameter_shapes = {tuple(sorted(parameter.shape)) for parameter in model.parameters()}
    counted_addresses: set[int] = set()
    activation_bytes = 0

    def count_tensor(tensor: Tensor) -> Tensor:
        nonlocal activation_bytes
        is_weight = tuple(sorted(tensor.shape)) in parameter_shapes  # Perhaps transposed, or cast by autocast.
        if tensor.layout == torch.strided and not is_weight:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in counted_addresses:
                counted_addresses.add(storage.data_ptr())
                activation_bytes += storage.nbytes()
        return tensor.detach()

    def restore_tensor(tensor: Tensor) -> Tensor:
        counted_addresses.clear()  # The backward pass frees these addresses for the next micro-batch.
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count_tensor, restore_tensor):
        trainer.train_step()
    return activation_bytes


def _estimate_parameter_state_bytes(model: nn.Module) -> int:
    return sum(
        parameter.numel() * (BYTES_PER_TRAINED_PARAMETER if parameter.requires_grad else BYTES_PER_FROZEN_PARAMETER)
        for parameter in model.parameters()
    )


def _measure_step_seconds(trainer: Trainer, first_step: int, device: torch.device) -> float:
    """Return the mean duration of the optimizer steps from `first_step` on, measured for about `TRIAL_SECONDS`."""
    trainer.state.step = max(trainer.state.step, first_step)
    start_time = read_synchronized_clock(device)
    elapsed_seconds = 0.0
    step_count = 0
    while elapsed_seconds < TRIAL_SECONDS and step_count < trainer.total_steps:
        trainer.train_step()
        step_count += 1
        elapsed_seconds = read_synchronized_clock(device) - start_time
    return elapsed_seconds / step_count


def _count_retained_checkpoints(config: RunConfig, step_count: int, evaluation_count: int, seconds: float) -> int:
    if config.keep != "checkpoints":
        return 0
    save_count = evaluation_count + int(seconds / (60 * config.train.save_every_minutes))
    if config.train.save_every_steps:
        save_count += step_count // config.train.save_every_steps
    return min(save_count, config.train.keep_checkpoints)
