"""Logging, profiling, mixed precision and the learning rate schedule."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from distsyn.train.config import TrainConfig
from tests.support import run_cli
from tests.train.helpers import (
    RegressionDataset,
    RegressionModel,
    create_trainer,
    read_metrics,
    read_optimizer_state,
    read_results,
)


def test_metrics_are_written_to_jsonl_tensorboard_and_the_log(tmp_path, pretrain):
    assert (
        run_cli(*pretrain, "train.max_steps=25", "train.eval_every_steps=20", "train.lr=0.02", "--out", tmp_path) == 0
    )
    records = read_metrics(tmp_path)
    assert [(record["step"], "dev_loss" in record) for record in records] == [(10, False), (20, True), (25, True)]
    assert records[-1]["loss"] < records[0]["loss"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    metric_names_by_section = {
        "train": ["loss", "lr", "grad_norm"],
        "speed": ["tokens_per_second", "step_seconds", "peak_arithmetic_share", "data_wait_share", "memory_gb"],
    }
    for section, metric_names in metric_names_by_section.items():
        for name in metric_names:
            values = [event.value for event in events.Scalars(f"{section}/{name}")]
            assert values == pytest.approx([record[name] for record in records])
            assert min(values) > 0
    assert [event.step for event in events.Scalars("dev/loss")] == [20, 25]
    log_text = (tmp_path / "train.log").read_text()
    assert "step 25/25" in log_text
    assert "ETA" in log_text
    assert "\x1b" not in log_text


@pytest.mark.filterwarnings("ignore:Profiler won't be using warmup")
@pytest.mark.parametrize(("max_steps", "expected_steps"), [(14, [10, 11]), (3, [1, 2]), (1, [0])])
def test_profiler_writes_a_trace_of_the_requested_steps(tmp_path, max_steps, expected_steps):
    with create_trainer(tmp_path, RegressionModel(), max_steps=max_steps, profile_steps=2) as trainer:
        trainer.run_training(lambda: {"loss": 1.0}, "loss")
    (trace_path,) = tmp_path.glob("tensorboard/rank-0.*.trace.json")
    event_names = [event["name"] for event in json.loads(trace_path.read_text())["traceEvents"]]
    assert {f"ProfilerStep#{step}" for step in expected_steps} <= set(event_names)
    assert event_names.count("Optimizer.step#FusedClippingOptimizer.step") == len(expected_steps)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_changes_rounding_but_stores_fp32_weights(tmp_path, pretrain, precision):
    for name in ("fp32", precision):
        assert run_cli(*pretrain, "train.max_steps=5", f"train.precision={name}", "--out", tmp_path / name) == 0
    run_directory = tmp_path / precision
    assert 0 < abs(read_results(tmp_path / "fp32")["dev"]["loss"] - read_results(run_directory)["dev"]["loss"]) < 0.1
    assert {tensor.dtype for tensor in load_file(run_directory / "model/model.safetensors").values()} == {torch.float32}
    assert ("loss_scale" in read_optimizer_state(run_directory, 5)) == (precision == "fp16")


@pytest.mark.slow
def test_dse_learns_in_bf16(tmp_path, finetune, relations):
    data = [f"data.train={relations['dev']}", f"data.dev={relations['train']}"]
    assert run_cli(*finetune, *data, "train.precision=bf16", "train.lr=0.03", "train.epochs=4", "--out", tmp_path) == 0
    assert read_results(tmp_path)["test"]["f1"] > 0.9


@pytest.mark.parametrize(
    ("warmup", "stable", "expected_scales"), [(0.2, 0.4, [1, 1, 1, 1, 1 / 2]), (0.4, 0, [1 / 2, 1, 1, 2 / 3, 1 / 3])]
)
def test_learning_rate_warms_up_stays_constant_and_decays_linearly(warmup, stable, expected_scales):
    config = TrainConfig(warmup=warmup, stable=stable)
    assert [config.get_learning_rate_scale(step, 5) for step in range(5)] == pytest.approx(expected_scales)


class UnlabeledDataset(RegressionDataset):
    def build_batch(self, indices, seed):
        return super().build_batch([], seed)._replace(tokens=48)


def test_batch_without_targets_does_not_change_the_weights(tmp_path):
    with create_trainer(tmp_path, RegressionModel(), UnlabeledDataset(), weight_decay=0) as trainer:
        trainer.train_step()
    totals = trainer.meter.collect_totals({})
    assert (totals["targets"], totals["loss"], totals["tokens"]) == (0, 0, 48)
    assert_close(trainer.model.state_dict(), RegressionModel().state_dict(), atol=0, rtol=0)
