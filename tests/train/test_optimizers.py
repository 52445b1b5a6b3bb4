"""FusedClippingOptimizer against torch.optim, whose private kernels it calls."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from distsyn.train.config import TrainConfig
from distsyn.train.optimizers import FusedClippingOptimizer, build_parameter_groups, orthogonalize_matrices
from tests.train.helpers import RegressionDataset, RegressionModel


def build_optimizer(model, **config_fields):
    config = TrainConfig(lr=0.01, weight_decay=0.1, **config_fields)
    return FusedClippingOptimizer(build_parameter_groups(model, config), config.clip_norm)


def run_backward(model, step):
    model.zero_grad()
    model(RegressionDataset().build_batch(list(range(step, step + 8)), ())).backward()


@pytest.mark.parametrize("clip_norm", [0.5, 1e9])
@pytest.mark.parametrize(("algorithm", "tolerance"), [("adamw", 1e-6), ("muon", 2e-3)])
def test_updates_and_state_keys_match_torch_optim(monkeypatch, algorithm, tolerance, clip_norm):
    monkeypatch.setattr("distsyn.train.optimizers.has_native_bf16", lambda device: True)  # torch's Muon uses bf16.
    model = RegressionModel()
    reference_model = copy.deepcopy(model)
    optimizer = build_optimizer(model, optimizer=algorithm, clip_norm=clip_norm)
    matrices = [parameter for parameter in reference_model.parameters() if parameter.ndim == 2]
    vectors = [parameter for parameter in reference_model.parameters() if parameter.ndim == 1]
    vector_optimizer = torch.optim.AdamW(vectors, lr=0.01, weight_decay=0)
    matrix_optimizer = torch.optim.AdamW(matrices, lr=0.01, weight_decay=0.1)
    if algorithm == "muon":
        matrix_optimizer = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step in range(3):  # `rare_offset` has a gradient in the first step only.
        run_backward(reference_model, step)
        for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
            parameter.grad = copy.deepcopy(reference.grad)
        expected_norm = nn.utils.clip_grad_norm_(reference_model.parameters(), clip_norm)
        for each_optimizer in (optimizer, vector_optimizer, matrix_optimizer):
            each_optimizer.step()
        assert_close(optimizer.gradient_norm, expected_norm)
    assert_close(model.state_dict(), reference_model.state_dict(), atol=tolerance, rtol=0)
    reference_state = vector_optimizer.state | matrix_optimizer.state
    for parameter, reference in zip(model.parameters(), reference_model.parameters(), strict=True):
        assert_close(optimizer.state[parameter], reference_state[reference])


@pytest.mark.parametrize("shape", [(8, 8), (8, 40), (40, 8), (1, 8)])
def test_orthogonalization_applies_the_polynomial_to_the_singular_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    left_vectors, singular_values, right_vectors = torch.linalg.svd(matrices.double(), full_matrices=False)
    singular_values = singular_values / singular_values.norm(dim=1, keepdim=True)
    for _ in range(5):
        singular_values = 3.4445 * singular_values - 4.7750 * singular_values**3 + 2.0315 * singular_values**5
    expected = left_vectors * singular_values[:, None] @ right_vectors
    assert_close(orthogonalize_matrices(matrices), expected.float(), atol=1e-3, rtol=0)
    assert_close(orthogonalize_matrices(matrices[0]), expected[0].float(), atol=1e-3, rtol=0)


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.dtypes.update(argument.dtype for argument in args if isinstance(argument, torch.Tensor))
        return operator(*args, **kwargs or {})


def test_muon_does_not_use_bf16_on_a_cpu_without_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    model = RegressionModel()
    optimizer = build_optimizer(model, optimizer="muon")
    run_backward(model, step=0)
    with DtypeRecorder() as recorder:
        optimizer.step()
    assert recorder.dtypes == {torch.float32}


def test_onednn_reports_whether_it_supports_bf16():
    assert torch.ops.mkldnn._is_mkldnn_bf16_supported() in (False, True)


def test_gradients_that_share_storage_are_clipped_once():
    model = nn.ParameterList([torch.zeros(4), torch.zeros(4)])
    optimizer = build_optimizer(model, clip_norm=1)
    shared_gradient = torch.full((4,), 10.0)
    for parameter in model:
        parameter.grad = shared_gradient.detach()
    optimizer.step()
    for parameter in model:
        assert_close(optimizer.state[parameter]["exp_avg"], torch.full((4,), 0.1 / 8**0.5))


@pytest.mark.parametrize("algorithm", ["adamw", "muon"])
def test_loss_scale_is_removed_and_an_overflow_skips_the_step(algorithm):
    model = RegressionModel()
    reference_model = copy.deepcopy(model)
    optimizer = build_optimizer(model, optimizer=algorithm)
    scaler = torch.amp.GradScaler("cpu")
    batch = RegressionDataset().build_batch(list(range(8)), ())
    for loss_factor in (float("inf"), 1):
        optimizer.zero_grad()
        scaler.scale(model(batch) * loss_factor).backward()
        scaler.step(optimizer)
        scaler.update()
    reference_optimizer = build_optimizer(reference_model, optimizer=algorithm)
    run_backward(reference_model, step=0)
    reference_optimizer.step()
    assert_close(optimizer.gradient_norm, reference_optimizer.gradient_norm)
    assert_close(model.state_dict(), reference_model.state_dict())
