"""Parameter groups, and AdamW and Muon updates with fused gradient clipping."""

import math
from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distsyn.models.huggingface.packed_transformer import PackedTransformer
from distsyn.train.config import TrainConfig
from distsyn.train.precision import has_native_bf16

type ParameterGroup = dict[str, Any]

ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
CLIPPING_EPSILON = 1e-6
MAX_MUON_DIMENSION = 8192  # A larger dimension is a vocabulary.
MUON_MOMENTUM = 0.95
MUON_UPDATE_RMS = 0.2  # The typical RMS of an AdamW update, so that one learning rate suits both algorithms.
NEWTON_SCHULZ_STEPS = 5
# The polynomial that each Newton-Schulz step applies to the singular values.
LINEAR_COEFFICIENT = 3.4445
CUBIC_COEFFICIENT = -4.7750
QUINTIC_COEFFICIENT = 2.0315


class _GroupKey(NamedTuple):
    learning_rate: float
    weight_decay: float
    muon_shape: torch.Size | None  # Matrices of one shape can be orthogonalized as a batch. None selects AdamW.


class _GroupTensors(NamedTuple):
    """Parallel lists for the parameters of one group that have a gradient."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    state: dict[str, list[Tensor]]


def find_hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of `model` that Muon updates: linear and LSTM matrices without a vocabulary dimension."""
    candidates = _find_parameters(model, (nn.Linear, nn.LSTM)) - _find_parameters(model, (nn.Embedding,))
    return {matrix for matrix in candidates if matrix.ndim == 2 and max(matrix.shape) <= MAX_MUON_DIMENSION}


def _find_parameters(model: nn.Module, module_types: tuple[type[nn.Module], ...]) -> set[nn.Parameter]:
    modules = [module for module in model.modules() if isinstance(module, module_types)]
    return {parameter for module in modules for parameter in module.parameters()}


def build_parameter_groups(model: nn.Module, config: TrainConfig) -> list[ParameterGroup]:
    """Group the trainable parameters of `model` by learning rate, weight decay and update algorithm."""
    transformer_parameters = _find_parameters(model, (PackedTransformer,))
    muon_parameters = find_hidden_matrices(model) if config.optimizer == "muon" else set()
    parameters_by_key: dict[_GroupKey, list[nn.Parameter]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            key = _GroupKey(
                learning_rate=config.lr if parameter in transformer_parameters else config.new_layer_lr or config.lr,
                weight_decay=config.weight_decay if parameter.ndim > 1 else 0.0,
                muon_shape=parameter.shape if parameter in muon_parameters else None,
            )
            parameters_by_key[key].append(parameter)
    return [
        {"params": parameters, "lr": key.learning_rate, "weight_decay": key.weight_decay, "muon": bool(key.muon_shape)}
        for key, parameters in parameters_by_key.items()
    ]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximate the orthogonal factor of `matrices`, [M, N] or [B, M, N], by Newton-Schulz iteration."""
    row_count, column_count = matrices.shape[-2:]
    if row_count > column_count:
        return orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    if matrices.dtype == torch.float32 and column_count >= 2 * row_count:
        return _iterate_on_gram_matrix(matrices @ matrices.mT) @ matrices
    for _ in range(NEWTON_SCHULZ_STEPS):
        polynomial = _compute_higher_order_terms(matrices @ matrices.mT)  # [B, M, M]
        matrices = _add_product(matrices, polynomial, beta=LINEAR_COEFFICIENT)
    return matrices


def _add_product(matrices: Tensor, factors: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """Return `beta * matrices + alpha * factors @ matrices` from one kernel."""
    kernel = torch.addmm if matrices.ndim == 2 else torch.baddbmm
    return kernel(matrices, factors, matrices, beta=beta, alpha=alpha)


def _compute_higher_order_terms(gram: Tensor) -> Tensor:
    return _add_product(gram, gram, beta=CUBIC_COEFFICIENT, alpha=QUINTIC_COEFFICIENT)


def _iterate_on_gram_matrix(gram: Tensor) -> Tensor:
    """Return the product [B, M, M] of all iterations' polynomials, from the initial Gram matrix [B, M, M].

    No iteration involves the longer dimension N, which saves 44% of the FLOPs at N = 4 M. It is unstable in bf16.
    """
    polynomials: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEPS):
        if polynomials:
            gram = polynomials[-1] @ gram @ polynomials[-1]
        polynomial = _compute_higher_order_terms(gram)
        polynomial.diagonal(dim1=-2, dim2=-1).add_(LINEAR_COEFFICIENT)
        polynomials.append(polynomial)
    return reduce(torch.matmul, reversed(polynomials))


class FusedClippingOptimizer(torch.optim.Optimizer):
    """Clips the global gradient norm and applies AdamW or Muon per group, without reading a value from the device.

    The updates and state keys are those of torch.optim.AdamW and torch.optim.Muon. This class calls the multi-tensor
    kernels directly, because those optimizers inspect every parameter in Python on every step, and torch.optim.Muon
    uses bf16 even where it is emulated. The state is allocated up front, so the first forward pass already runs with
    the memory that later ones have.

    Args:
        groups: The result of `build_parameter_groups`, on one device.
        max_norm: The gradient clipping threshold.
    """

    _step_supports_amp_scaling = True  # In fp16, GradScaler then sets `grad_scale` and `found_inf` around `step`.

    def __init__(self, groups: list[ParameterGroup], max_norm: float) -> None:
        super().__init__(groups, defaults={})
        self.max_norm = max_norm
        self.parameters: list[Tensor] = [parameter for group in groups for parameter in group["params"]]
        device = self.parameters[0].device
        self.muon_dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
        self.gradient_norm = torch.zeros((), device=device)  # Of the last step, before clipping.
        self._group_states = [self._allocate_state(group) for group in self.param_groups]

    def _allocate_state(self, group: ParameterGroup) -> dict[str, list[Tensor]]:
        parameters = group["params"]
        buffer_names = ["momentum_buffer"] if group["muon"] else ["exp_avg", "exp_avg_sq"]
        state = {name: [torch.zeros_like(parameter) for parameter in parameters] for name in buffer_names}
        if not group["muon"]:
            state["step"] = [torch.zeros((), device=parameter.device) for parameter in parameters]
        for index, parameter in enumerate(parameters):
            self.state[parameter] = {name: tensors[index] for name, tensors in state.items()}
        return state

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group_tensors = [
            _select_tensors(group["params"], state)
            for group, state in zip(self.param_groups, self._group_states, strict=True)
        ]
        gradients = [gradient for tensors in group_tensors for gradient in tensors.gradients]
        if not gradients:
            return
        loss_scale: Tensor | None = getattr(self, "grad_scale", None)
        overflow: Tensor | None = getattr(self, "found_inf", None)
        self.gradient_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if loss_scale is not None:
            self.gradient_norm /= loss_scale
        divisor = ((self.gradient_norm + CLIPPING_EPSILON) / self.max_norm).clamp_(min=1)
        if loss_scale is not None:
            divisor *= loss_scale
        _copy_aliased_gradients(gradients, group_tensors)
        for group, tensors in zip(self.param_groups, group_tensors, strict=True):
            if not tensors.parameters:
                continue
            if not group["muon"]:
                _apply_adamw(group, tensors, divisor, overflow)
            elif overflow is None or not overflow.item():  # Only Muon in fp16 waits for the device.
                _apply_muon(group, tensors, divisor, self.muon_dtype)


def _select_tensors(parameters: list[Tensor], state: dict[str, list[Tensor]]) -> _GroupTensors:
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if len(gradients) < len(parameters):
        indices = [index for index, parameter in enumerate(parameters) if parameter.grad is not None]
        parameters = [parameters[index] for index in indices]
        state = {name: [tensors[index] for index in indices] for name, tensors in state.items()}
    return _GroupTensors(parameters, gradients, state)


def _copy_aliased_gradients(gradients: list[Tensor], group_tensors: list[_GroupTensors]) -> None:
    """The updates overwrite the gradients, and a CUDA graph may return one buffer for two parameters."""
    if len(set(map(Tensor.data_ptr, gradients))) == len(gradients):
        return
    addresses = set()
    for tensors in group_tensors:
        for index, gradient in enumerate(tensors.gradients):
            if gradient.data_ptr() in addresses:
                tensors.gradients[index] = gradient.clone()
            addresses.add(gradient.data_ptr())


def _apply_adamw(group: ParameterGroup, tensors: _GroupTensors, divisor: Tensor, overflow: Tensor | None) -> None:
    step_counts = tensors.state["step"]
    torch._foreach_add_(step_counts, 1)
    torch._fused_adamw_(
        tensors.parameters,
        tensors.gradients,
        tensors.state["exp_avg"],
        tensors.state["exp_avg_sq"],
        [],
        step_counts,
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        grad_scale=divisor,
        found_inf=overflow,
        **ADAM_OPTIONS,
    )
    if overflow is not None:
        torch._foreach_sub_(step_counts, [overflow] * len(step_counts))


def _apply_muon(group: ParameterGroup, tensors: _GroupTensors, divisor: Tensor, dtype: torch.dtype) -> None:
    parameters, gradients, state = tensors
    torch._foreach_div_(gradients, divisor)
    torch._foreach_lerp_(state["momentum_buffer"], gradients, 1 - MUON_MOMENTUM)
    torch._foreach_lerp_(gradients, state["momentum_buffer"], MUON_MOMENTUM)  # Nesterov momentum.
    if divisor.is_cuda:  # Batching saves kernel launches. On a CPU, batched products are slower than single ones.
        stacked_updates = orthogonalize_matrices(torch.stack(gradients).to(dtype))  # [B, M, N]
        updates = list(stacked_updates.to(torch.float32).contiguous())
    else:
        updates = [orthogonalize_matrices(gradient.to(dtype)) for gradient in gradients]
    step_size = group["lr"] * MUON_UPDATE_RMS * math.sqrt(max(parameters[0].shape))
    torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
    torch._foreach_add_(parameters, updates, alpha=-step_size)
