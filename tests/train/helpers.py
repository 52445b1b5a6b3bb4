"""A small model and dataset for the trainer's tests, and ways to intercept a training command."""

import json
from contextlib import closing, contextmanager
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from distsyn.distributed.context import join_process_group
from distsyn.storage.formats.run_directory import RunDirectory
from distsyn.train.config import TrainConfig
from distsyn.train.trainer import Trainer
from tests.support import run_cli

FEATURE_COUNT = 16


class RegressionBatch(NamedTuple):
    features: Tensor  # [B, FEATURE_COUNT]
    labels: Tensor  # [B, 1]
    indices: list[int]
    tokens: int
    targets: int


class RegressionDataset:
    def __init__(self, example_count=64):
        self.features = torch.randn(example_count, FEATURE_COUNT, generator=torch.Generator().manual_seed(0))
        self.labels = self.features[:, :2].sum(1, keepdim=True)

    def __len__(self):
        return len(self.labels)

    def build_batch(self, indices, seed):
        return RegressionBatch(self.features[indices], self.labels[indices], indices, len(indices), len(indices))


class RegressionModel(nn.Module):
    """An MLP. Only example 0 uses `rare_offset`, so that parameter has no gradient on most ranks."""

    def __init__(self, hidden_layer_count=2, hidden_size=32):
        super().__init__()
        torch.manual_seed(0)
        self.rare_offset = nn.Parameter(torch.ones(1))
        self.layers = nn.Sequential(nn.Linear(FEATURE_COUNT, hidden_size), nn.Tanh())
        for _ in range(hidden_layer_count):
            self.layers.extend([nn.Linear(hidden_size, hidden_size), nn.Tanh()])
        self.layers.append(nn.Linear(hidden_size, 1))

    def forward(self, batch):
        loss = (self.layers(batch.features).float() - batch.labels).square().sum()
        return loss + self.rare_offset.square().sum() if 0 in batch.indices else loss


@contextmanager
def create_trainer(run_directory, model, dataset=None, device="cpu", **config_fields):
    default_fields = {"batch_size": 64, "max_steps": 20, "eval_every_steps": 100, "precision": "fp32"}
    config = TrainConfig(**default_fields | config_fields)
    with join_process_group(device) as distributed:
        trainer = Trainer(model, dataset or RegressionDataset(), config, 0, run_directory, distributed)
        with closing(trainer):
            yield trainer


def get_first_step_gradients(optimizer_state):
    """After one step, AdamW's first moment is a tenth of the clipped gradient."""
    return {
        key.removesuffix(":exp_avg"): 10 * moment.cpu()
        for key, moment in optimizer_state.items()
        if key.endswith(":exp_avg")
    }


def compute_step_gradients(run_directory, model, **options):
    with create_trainer(run_directory, model, clip_norm=1e9, **options) as trainer:
        trainer.train_step()
        return get_first_step_gradients(trainer.engine.gather_optimizer_state())


def read_checkpoint_weights(run_directory, step):
    return load_file(RunDirectory(run_directory).get_checkpoint(step).weights_path)


def read_optimizer_state(run_directory, step):
    return load_file(RunDirectory(run_directory).get_checkpoint(step).optimizer_path)


def read_metrics(run_directory):
    return RunDirectory(run_directory).read_metrics()


def read_results(run_directory):
    return RunDirectory(run_directory).read_results()


def read_deepspeed_config(run_directory):
    return json.loads(RunDirectory(run_directory).deepspeed_config_path.read_text())


class SimulatedCrash(BaseException):
    """No `except Exception` handles it, so the command cannot save anything."""


class TrainingInputs(NamedTuple):
    model: nn.Module
    dataset: object
    config: TrainConfig


def capture_training_inputs(command, output_directory):
    """Run `command` until it creates its trainer, and return the untrained model, the dataset and the config."""
    captured_inputs = []

    def capture_arguments(trainer, model, dataset, config, *arguments, **options):
        captured_inputs.append(TrainingInputs(model, dataset, config))
        raise SimulatedCrash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(Trainer, "__init__", capture_arguments)
        run_cli(*command, "--out", output_directory)
    return captured_inputs[0]


def run_with_callback(step, callback, *command):
    """Run `command` in this process, and call `callback` after `step`. Return the exit code, or "crashed"."""
    original_train_step = Trainer.train_step

    def train_step_with_callback(trainer):
        original_train_step(trainer)
        if trainer.state.step == step:
            callback()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", train_step_with_callback)
        try:
            return run_cli(*command)
        except SimulatedCrash:
            return "crashed"
