"""Converts AdamW's state between ZeRO's flat shards (stages 1 to 3) and full tensors keyed by parameter name.

This module uses private attributes of DeepSpeed's ZeRO optimizers, which create their state in the first step.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENT_KEYS = ("exp_avg", "exp_avg_sq")


def set_communication_dtype(parameters: Iterable[Any], dtype: torch.dtype) -> None:
    """Make ZeRO reduce the gradients of `parameters` in `dtype`. Under autocast it does so only for linear layers."""
    for parameter in parameters:
        parameter.comm_dtype = dtype


def _is_stage_3(zero_optimizer: Any) -> bool:
    return hasattr(zero_optimizer, "sub_group_size")


def _get_flat_shards(zero_optimizer: Any) -> list[Tensor]:
    if _is_stage_3(zero_optimizer):
        return zero_optimizer.fp32_partitioned_groups_flat
    return zero_optimizer.single_partition_of_fp32_groups


def _relink_state(zero_optimizer: Any) -> None:
    """Stages 1 and 2 link parameters to their state only once, when just the first parameter group has any."""
    if not _is_stage_3(zero_optimizer):
        zero_optimizer._relink_hp_params_optimizer_state()


def _get_trainable_parameters(model: nn.Module) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gather_state(deepspeed_utils: Any, zero_optimizer: Any, model: nn.Module, rank: int) -> dict[str, Tensor]:
    """Return the full state on rank 0, and an empty dictionary on the others. All ranks must call this.

    Args:
        deepspeed_utils: The module `deepspeed.utils`.
        zero_optimizer: The engine's ZeRO optimizer.
        model: The module that it trains.
        rank: This process's rank.
    """
    _relink_state(zero_optimizer)
    step_count = zero_optimizer.optimizer.state[_get_flat_shards(zero_optimizer)[0]]["step"]
    state: dict[str, Tensor] = {}
    for name, parameter in _get_trainable_parameters(model).items():
        parameter_state = {key: deepspeed_utils.safe_get_full_optimizer_state(parameter, key) for key in MOMENT_KEYS}
        parameter_state["step"] = step_count
        if rank == 0:
            state |= {f"{name}:{key}": tensor.to("cpu", copy=True) for key, tensor in parameter_state.items()}
    return state


def scatter_state(
    deepspeed_utils: Any, zero_optimizer: Any, model: nn.Module, state: dict[str, Tensor], rank: int
) -> None:
    """Load this rank's shard of the full `state`. The other parameters are those of `gather_state`."""
    step_count = max(tensor for key, tensor in state.items() if key.endswith(":step"))
    for flat_shard in _get_flat_shards(zero_optimizer):
        shard_state = {key: torch.zeros_like(flat_shard) for key in MOMENT_KEYS}
        shard_state["step"] = step_count.to(flat_shard.device, copy=True)
        zero_optimizer.optimizer.state[flat_shard] = shard_state
    _relink_state(zero_optimizer)
    for name, parameter in _get_trainable_parameters(model).items():
        for key in MOMENT_KEYS:
            moment = state[f"{name}:{key}"].to(parameter.device)
            if _is_stage_3(zero_optimizer):
                # Stage 3's setter for full tensors fails unless the world size divides their element count.
                shard_size = parameter.partition_numel()
                shard = moment.flatten()[rank * shard_size : (rank + 1) * shard_size]
                padded_shard = nn.functional.pad(shard, (0, shard_size - len(shard)))
                deepspeed_utils.safe_set_local_optimizer_state(parameter, padded_shard, key)
            else:
                deepspeed_utils.safe_set_full_optimizer_state(parameter, moment, key)
