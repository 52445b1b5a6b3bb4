"""FLOP counting, peak FLOP/s, and the absence of host synchronization in a step."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from distsyn.distributed.context import DistributedContext
from distsyn.train.flops import FlopCounter, get_published_peak_flops
from distsyn.train.throughput import ThroughputMeter, compute_training_metrics
from tests.train.helpers import RegressionDataset, RegressionModel, create_trainer

VALUE_READING_METHODS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
VALUE_READING_OPERATORS = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}


class MethodRecorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "config_fields", [{}, {"optimizer": "muon"}, {"precision": "bf16", "micro_batch_size": 20}, {"precision": "fp16"}]
)
def test_step_reads_no_tensor_value(tmp_path, config_fields):
    with create_trainer(tmp_path, RegressionModel(), **config_fields) as trainer:
        trainer.train_step()
        with MethodRecorder() as methods, OperatorRecorder() as operators:
            trainer.train_step()
    assert "_fused_adamw_" in operators.names
    assert not VALUE_READING_METHODS.intersection(methods.names)
    assert not VALUE_READING_OPERATORS.intersection(operators.names)
    assert trainer.engine.deepspeed_config["timers"] == {"throughput": {"enabled": False}}


def test_operator_count_of_the_update_is_independent_of_the_parameter_count(tmp_path):
    operator_counts = set()
    for hidden_layer_count in (1, 10):
        with create_trainer(tmp_path, RegressionModel(hidden_layer_count)) as trainer:
            trainer.engine.compute_gradients(trainer.loader.get_batch(0, 64).micro_batches, 64)
            with OperatorRecorder() as operators:
                trainer.engine.apply_gradients(1.0)
        operator_counts.add(len(operators.names))
    assert len(operator_counts) == 1
    assert max(operator_counts) < 15


class CheckpointedSequential(nn.Sequential):
    def forward(self, features):
        return checkpoint(super().forward, features, use_reentrant=False)


def test_linear_layer_count_matches_torch_and_excludes_recomputation():
    model = RegressionModel()
    model.layers[2].weight.requires_grad = False
    batch = RegressionDataset().build_batch(list(range(8)), ())
    with FlopCounterMode(display=False) as torch_counter:
        model(batch).backward()
    model.layers = CheckpointedSequential(*model.layers)
    flop_counter = FlopCounter(model)
    model(batch).backward()
    assert flop_counter.flop_count == torch_counter.get_total_flops()


class ReportingLayer(nn.Module):
    training_flops = 0.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, features):
        self.training_flops += 1000
        return self.linear(features)


def test_module_that_reports_flops_gets_no_hooks():
    layer = ReportingLayer()
    model = nn.Sequential(layer)
    flop_counter = FlopCounter(model)
    layer(torch.ones(4))  # As in validation, which does not call the model's forward method.
    model(torch.ones(4))
    model(torch.ones(4))
    assert flop_counter.flop_count == 2000
    assert not any(module._forward_hooks for module in layer.modules())


@pytest.mark.parametrize(
    ("device_name", "expected_flops"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA A10", 125e12),
        ("NVIDIA L40S", 362e12),
        ("NVIDIA L4", 121e12),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_published_peak_is_selected_by_device_name(device_name, expected_flops):
    assert get_published_peak_flops(device_name, torch.bfloat16) == expected_flops


def test_cpu_peak_is_measured_again_when_training_exceeds_it(monkeypatch):
    measured_peaks = iter([1.0, 1e15])
    monkeypatch.setattr("distsyn.train.throughput.measure_matmul_flops", lambda *arguments: next(measured_peaks))
    meter = ThroughputMeter(DistributedContext(torch.device("cpu")), torch.float32)
    utilizations = []
    for flops in (1e3, 1e9):
        meter.record_step(torch.ones(()), torch.ones(()), flops=flops, targets=1, tokens=1, waiting=0)
        utilizations.append(compute_training_metrics(meter.collect_totals({}))["peak_arithmetic_share"])
    assert utilizations[0] == pytest.approx(1)
    assert meter.peak_flops == 1e15
