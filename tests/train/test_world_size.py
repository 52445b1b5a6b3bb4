"""Results do not depend on the world size or on the launcher."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

from tests import support
from tests.support import (
    generate_relation_records,
    read_json_records,
    run_cli,
    run_on_ranks,
    run_subprocess,
    write_json_records,
)
from tests.train.helpers import (
    capture_training_inputs,
    get_first_step_gradients,
    read_deepspeed_config,
    read_metrics,
    read_optimizer_state,
    read_results,
)

pytestmark = pytest.mark.slow

ONE_UNCLIPPED_STEP = ["train.max_steps=1", "train.clip_norm=1e9"]
EXAMPLE_COUNT = 42
TORCHRUN_COMMAND = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]


def read_gradients(run_directory):
    return get_first_step_gradients(read_optimizer_state(run_directory, step=1))


@pytest.fixture(scope="module")
def full_batch_command(finetune):
    return [*finetune, *ONE_UNCLIPPED_STEP, "encoder.dropout=0", f"train.batch_size={EXAMPLE_COUNT}"]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory, full_batch_command, pretrain):
    """Every case at world sizes 1, 2 and 3, as `<case>-<world size>`. The cases of one size share a launch."""
    directory = tmp_path_factory.mktemp("world-size")
    dev_path = write_json_records(directory / "dev.jsonl", generate_relation_records(2, seed=9))
    test_path = write_json_records(directory / "test.jsonl", generate_relation_records(2, seed=10))
    commands_by_case = {
        "full": full_batch_command,
        "accumulated": [*full_batch_command, "train.micro_batch_size=11"],
        "masked": [*pretrain, *ONE_UNCLIPPED_STEP, "model.dropout=0", "train.batch_size=7", "train.micro_batch_size=2"],
        "idle": [*full_batch_command, "train.batch_size=1", f"data.dev={dev_path}", f"data.test={test_path}"],
    }

    def list_commands(world_size):
        return [[*command, "--out", directory / f"{case}-{world_size}"] for case, command in commands_by_case.items()]

    for command in list_commands(1):
        assert run_cli(*command) == 0
    run_subprocess(*TORCHRUN_COMMAND, sys.executable, "-P", support.__file__, json.dumps(list_commands(2), default=str))
    assert run_on_ranks(3, *list_commands(3)) == 0
    return directory


def test_every_split_of_a_batch_gives_the_mean_gradient(tmp_path, runs_directory, full_batch_command):
    model, dataset, _ = capture_training_inputs(full_batch_command, tmp_path)
    for index in range(EXAMPLE_COUNT):
        (model(dataset.build_batch([index], (0, 0))) / EXAMPLE_COUNT).backward()
    expected_gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    expected_norm = torch.nn.utils.get_total_norm(expected_gradients.values()).item()

    accumulation_steps_by_run = {"full-1": 1, "accumulated-1": 4, "accumulated-2": 2, "full-3": 1, "accumulated-3": 2}
    for run_name, accumulation_steps in accumulation_steps_by_run.items():
        run_directory = runs_directory / run_name
        assert read_deepspeed_config(run_directory)["gradient_accumulation_steps"] == accumulation_steps
        assert_close(read_gradients(run_directory), expected_gradients, atol=1e-6, rtol=1e-4)
        assert read_metrics(run_directory)[0]["grad_norm"] == pytest.approx(expected_norm, rel=1e-4)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("case", ["masked", "idle"])
def test_uneven_and_idle_ranks_change_neither_gradient_nor_loss(runs_directory, case, world_size):
    reference_run = runs_directory / f"{case}-1"
    distributed_run = runs_directory / f"{case}-{world_size}"
    assert_close(read_gradients(distributed_run), read_gradients(reference_run), atol=1e-6, rtol=1e-4)
    (expected_metrics,) = read_metrics(reference_run)
    (actual_metrics,) = read_metrics(distributed_run)
    for name in ("loss", "dev_loss"):
        assert actual_metrics[name] == pytest.approx(expected_metrics[name], rel=1e-4)


def read_predictions(run_directory):
    return [(record["id"], record["prediction"]) for record in read_json_records(run_directory / "predictions.jsonl")]


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize(("case", "example_count"), [("full", 277), ("idle", 2)])
def test_each_example_is_evaluated_once_at_any_world_size(runs_directory, case, example_count, world_size):
    reference_run = runs_directory / f"{case}-1"
    distributed_run = runs_directory / f"{case}-{world_size}"
    for split in ("dev", "test"):
        metrics = read_results(distributed_run)[split]
        assert metrics == pytest.approx(read_results(reference_run)[split], rel=1e-4)
        assert metrics["examples"] == example_count
    predictions = read_predictions(distributed_run)
    assert predictions == read_predictions(reference_run)
    assert [example_id for example_id, _ in predictions] == [f"e{index}" for index in range(example_count)]
