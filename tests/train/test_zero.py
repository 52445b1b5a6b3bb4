"""Every ZeRO stage and optimizer against plain PyTorch, and resuming at another stage and world size."""

import re
import shutil

import pytest
import torch
from torch.testing import assert_close

from distsyn.data.sampling import sample_batch_indices
from distsyn.storage.formats.run_directory import RunDirectory
from tests.support import TINY_BILM, run_cli, run_on_ranks
from tests.train.helpers import (
    capture_training_inputs,
    read_checkpoint_weights,
    read_deepspeed_config,
    read_metrics,
    read_optimizer_state,
)

pytestmark = pytest.mark.slow

STEP_COUNT = 20
TRAINING_OVERRIDES = [
    f"train.max_steps={STEP_COUNT}",
    f"train.eval_every_steps={STEP_COUNT}",
    "train.batch_size=7",
    "train.micro_batch_size=3",  # With two ranks, one runs two micro-batches and the other one.
    "train.lr=1e-3",
    "train.log_every_steps=1",
    "train.save_every_steps=5",
    "train.keep_checkpoints=9",
]
SUPPORTED_CASES = [("bert", 0), ("bert", 1), ("bert", 2), ("bert", 3), ("bilm", 1), ("bilm", 2), ("dse", 1), ("dse", 2)]


@pytest.fixture(scope="module")
def commands(pretrain, finetune, text_file):
    bert_command = [*pretrain, "model.dropout=0", *TRAINING_OVERRIDES]
    return {
        "bert": bert_command,
        "muon": [*bert_command, "train.optimizer=muon"],
        "bilm": ["pretrain", "pretrain/bilm_tiny", f"data.train={text_file}", *TINY_BILM, *TRAINING_OVERRIDES],
        "dse": [*finetune, "encoder.dropout=0", *TRAINING_OVERRIDES],
    }


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory, commands):
    """Finished runs on two ranks, as `<case>-<ZeRO stage>`."""
    directory = tmp_path_factory.mktemp("zero")
    case_commands = [
        [*commands[case], f"train.zero_stage={zero_stage}", "--out", directory / f"{case}-{zero_stage}"]
        for case, zero_stage in [*SUPPORTED_CASES, ("muon", 0)]
    ]
    assert run_on_ranks(2, *case_commands) == 0
    return directory


def build_reference_adamw(parameters, config):
    return torch.optim.AdamW(
        [
            {"params": [parameter], "weight_decay": config.weight_decay if parameter.ndim > 1 else 0}
            for parameter in parameters
        ]
    )


def run_reference_step(training_inputs, optimizer, step):
    """Compute clipped gradients of the mean loss, step `optimizer`, and return the loss."""
    model, dataset, config = training_inputs
    model.zero_grad()
    batch = dataset.build_batch(sample_batch_indices(step, len(dataset), config.batch_size, 0).tolist(), (0, step))
    loss = model(batch) / batch.targets
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm)
    for group in optimizer.param_groups:
        group["lr"] = config.lr * config.get_learning_rate_scale(step, STEP_COUNT)
    optimizer.step()
    return loss.item()


def read_losses(run_directory):
    return [record["loss"] for record in read_metrics(run_directory)]


@pytest.mark.parametrize(("case", "zero_stage"), SUPPORTED_CASES)
def test_supported_stage_matches_plain_pytorch(tmp_path, runs_directory, commands, case, zero_stage):
    training_inputs = capture_training_inputs(commands[case], tmp_path)
    optimizer = build_reference_adamw(training_inputs.model.parameters(), training_inputs.config)
    expected_losses = [run_reference_step(training_inputs, optimizer, step) for step in range(STEP_COUNT)]
    run_directory = runs_directory / f"{case}-{zero_stage}"
    assert read_deepspeed_config(run_directory)["zero_optimization"]["stage"] == zero_stage
    assert read_losses(run_directory) == pytest.approx(expected_losses, abs=1e-5)
    actual_weights = read_checkpoint_weights(run_directory, STEP_COUNT)
    for name, parameter in training_inputs.model.named_parameters():
        if not name.endswith("key.bias"):  # Its exact gradient is zero, so AdamW amplifies rounding errors.
            assert_close(actual_weights[name], parameter.data, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "zero_stage", "remedy"), [("dse", 3, r"(to |=)2"), ("bilm", 3, r"(to |=)2"), ("muon", 1, "=adamw")]
)
def test_unsupported_stage_is_rejected(tmp_path, commands, case, zero_stage, remedy, capsys):
    assert run_cli(*commands[case], f"train.zero_stage={zero_stage}", "--out", tmp_path) == 2
    assert re.search(remedy, capsys.readouterr().err)
    assert not any(tmp_path.iterdir())


def orthogonalize_by_svd(matrix):
    left_vectors, singular_values, right_vectors = torch.linalg.svd(matrix, full_matrices=False)
    singular_values = singular_values / singular_values.norm()
    for _ in range(5):
        singular_values = 3.4445 * singular_values - 4.7750 * singular_values**3 + 2.0315 * singular_values**5
    return left_vectors * singular_values @ right_vectors


def test_muon_matches_its_definition(tmp_path, runs_directory, commands):
    """Nesterov momentum, then five Newton-Schulz steps, here on the singular values and in fp64."""
    training_inputs = capture_training_inputs(commands["muon"], tmp_path)
    parameters = dict(training_inputs.model.named_parameters())
    initial_weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    hidden_names = [name for name, parameter in parameters.items() if parameter.ndim == 2 and "embeddings" not in name]
    assert len(hidden_names) == 7
    adamw_parameters = [parameter for name, parameter in parameters.items() if name not in hidden_names]
    adamw = build_reference_adamw(adamw_parameters, training_inputs.config)
    momenta = dict.fromkeys(hidden_names, 0)
    for step in range(5):
        run_reference_step(training_inputs, adamw, step)
        learning_rate = adamw.param_groups[0]["lr"]
        for name in hidden_names:
            matrix = parameters[name]
            momenta[name] = 0.95 * momenta[name] + matrix.grad.double()
            update = 0.2 * max(matrix.shape) ** 0.5 * orthogonalize_by_svd(matrix.grad + 0.95 * momenta[name])
            matrix.data = matrix.data * (1 - 0.01 * learning_rate) - learning_rate * update.float()
    actual_weights = read_checkpoint_weights(runs_directory / "muon-0", 5)
    for name, parameter in parameters.items():
        if parameter.ndim == 2:  # The tolerance allows for orthogonalization in bf16.
            assert (actual_weights[name] - parameter).norm() < 0.15 * (parameter - initial_weights[name]).norm(), name


def copy_run_up_to_step(source_directory, step, target_directory):
    copied_run = RunDirectory(shutil.copytree(source_directory, target_directory))
    copied_run.results_path.unlink()
    for checkpoint in copied_run.list_checkpoints():
        if checkpoint.step > step:
            checkpoint.delete_directory()
    return target_directory


def test_run_resumes_at_another_world_size_and_stage(tmp_path, runs_directory, commands):
    """Two ranks train up to step 5, one rank up to step 10, and three ranks to the end."""
    zero_stages_by_run = {
        "bert-0": {1: 3, 3: 2},  # By world size.
        "bert-1": {1: 0, 3: 3},
        "bert-2": {1: 1, 3: 0},
        "bert-3": {1: 2, 3: 1},
        "muon-0": {1: 0, 3: 0},
    }
    source_directory = runs_directory
    for world_size, resume_step in ((1, 5), (3, 10)):
        target_directory = tmp_path / f"world-size-{world_size}"
        resume_commands = [
            [
                *commands[run_name.partition("-")[0]],
                f"train.zero_stage={zero_stages[world_size]}",
                "--out",
                copy_run_up_to_step(source_directory / run_name, resume_step, target_directory / run_name),
            ]
            for run_name, zero_stages in zero_stages_by_run.items()
        ]
        # One rank runs in a subprocess too, because ZeRO stage 3 patches torch for the rest of the process.
        assert run_on_ranks(world_size, *resume_commands) == 0
        source_directory = target_directory
    for run_name in zero_stages_by_run:
        resumed_run = source_directory / run_name
        reference_run = runs_directory / run_name
        log_text = (resumed_run / "train.log").read_text()
        assert re.search(r"(?s)1 x cpu.*from step 5\..*3 x cpu.*from step 10\.", log_text)
        is_muon = run_name.startswith("muon")
        assert read_losses(resumed_run) == pytest.approx(read_losses(reference_run), abs=1e-3 if is_muon else 1e-5)
        if not is_muon:
            expected_state = read_optimizer_state(reference_run, STEP_COUNT)
            assert_close(read_optimizer_state(resumed_run, STEP_COUNT), expected_state, atol=1e-5, rtol=1e-3)
