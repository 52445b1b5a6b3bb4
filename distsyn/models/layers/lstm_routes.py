"""The ways to run a one-layer nn.LSTM over packed rows. `lstm` chooses among them by device and size.

W is rows, N sequences, T steps, Z directions, D the input size and H the hidden size.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from distsyn.data.batch import compute_positions, upload_array
from distsyn.models.layers.kernels.forest_schedule import Traversal, build_forest_schedule
from distsyn.models.layers.lstm_recurrence import LSTMRecurrence

# The overhead of one call of the CPU's fused kernel, in rows: it reorders the weights, and in training their gradients.
INFERENCE_CALL_OVERHEAD = 48
TRAINING_CALL_OVERHEAD = 160
MAX_BLOCK_ROWS = 8192  # Bounds that kernel's workspace.
FORGET_GATE_INDEX = 1  # nn.LSTM stores the gates in the order i, f, g, o.

type LSTMState = tuple[Tensor, Tensor]  # The hidden state and the cell state.
type BoundLayer = Callable[[Tensor | None], Tensor]  # Takes the remaining input columns, or None for zeros.


class StepSchedule(NamedTuple):
    """Sequences are ranked longest first, so those that are active at a step are a prefix of the ranking."""

    ranks: np.ndarray  # [W]; of each row's sequence
    steps: list[np.ndarray]  # [Z][W]; the step at which each direction reads each row
    active_counts: np.ndarray  # [T]

    def compute_time_major_indices(self) -> list[np.ndarray]:
        """For each direction, return each row's index in time-major order."""
        step_offsets = self.active_counts.cumsum() - self.active_counts
        return [step_offsets[direction_steps] + self.ranks for direction_steps in self.steps]


def build_step_schedule(sequence_indices: np.ndarray, positions: np.ndarray, direction_count: int) -> StepSchedule:
    """Schedule rows in any order, given each row's sequence and its position in that sequence."""
    lengths = np.bincount(sequence_indices)
    ranks = np.argsort(-lengths, kind="stable").argsort()[sequence_indices]
    steps = [positions, lengths[sequence_indices] - 1 - positions]
    return StepSchedule(ranks, steps[:direction_count], np.bincount(positions))


def select_rows(rows: Tensor, indices: np.ndarray) -> Tensor:
    """Return `rows[indices]` for indices on the host."""
    return rows.index_select(0, upload_array(indices, rows.device))


def get_compute_dtype(parameter: Tensor) -> torch.dtype:
    """Return autocast's dtype on the device of `parameter`, or the dtype of `parameter` if autocast is off."""
    device_type = parameter.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return parameter.dtype


def get_weights(lstm: nn.LSTM) -> list[list[Tensor]]:
    """For each direction: the input weights, recurrent weights, their two biases, and any projection."""
    return lstm.all_weights  # type: ignore[return-value]


def _cast_weights(lstm: nn.LSTM, dtype: torch.dtype) -> list[list[Tensor]]:
    return [[weight.to(dtype) for weight in direction_weights] for direction_weights in get_weights(lstm)]


def _stack_directions(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def _restore_row_order(states: Tensor, time_major_indices: list[np.ndarray]) -> list[Tensor]:
    """From time-major states [Z, W, R] to each direction's states in the order of the input rows."""
    return [select_rows(rows, indices) for rows, indices in zip(states.unbind(), time_major_indices, strict=True)]


def _split_columns(weight: Tensor, column_count: int) -> tuple[Tensor, ...]:
    """Split off the first `column_count` columns. Splitting off all of them would copy the gradient for nothing."""
    remaining_count = weight.shape[1] - column_count
    return weight.split([column_count, remaining_count], dim=1) if remaining_count else (weight,)


def run_packed(lstm: nn.LSTM, rows: Tensor, schedule: StepSchedule, initial_state: LSTMState) -> Tensor:
    """Call `lstm` on a PackedSequence, which is cuDNN on a GPU. `initial_state` is [Z, N, H] each."""
    dtype = get_weights(lstm)[0][0].dtype
    indices = schedule.compute_time_major_indices()[0]
    inputs = PackedSequence(select_rows(rows, indices.argsort()).to(dtype), torch.from_numpy(schedule.active_counts))
    hidden_state, cell_state = (state.to(dtype).contiguous() for state in initial_state)
    # Autocast may run cuDNN's LSTM in fp16 even in a bf16 run, which has no loss scaling.
    with torch.autocast(rows.device.type, enabled=False):
        return select_rows(lstm(inputs, (hidden_state, cell_state))[0].data, indices)


def run_blockwise(lstm: nn.LSTM, rows: Tensor, schedule: StepSchedule, initial_state: LSTMState) -> Tensor:
    """Call the CPU's fused kernel, which takes only [T, N] blocks. Padding after a sequence's end has no effect."""
    dtype = get_compute_dtype(get_weights(lstm)[0][0])
    rows = rows.to(dtype)
    overhead = TRAINING_CALL_OVERHEAD if torch.is_grad_enabled() else INFERENCE_CALL_OVERHEAD
    shapes = list(_plan_blocks(schedule.active_counts.tolist(), overhead))
    step_counts, sequence_counts = zip(*shapes, strict=True)
    padded_counts = np.repeat(sequence_counts, step_counts)
    options: dict[str, Any] = {"num_layers": 1, "dropout": 0, "bidirectional": False, "batch_first": False}
    direction_outputs = []
    padded_indices = schedule._replace(active_counts=padded_counts).compute_time_major_indices()
    for direction, (weights, indices) in enumerate(zip(_cast_weights(lstm, dtype), padded_indices, strict=True)):
        source_rows = np.zeros(padded_counts.sum(), dtype=np.int64)
        source_rows[indices] = np.arange(len(indices))
        blocks = select_rows(rows, source_rows).split(np.multiply(step_counts, sequence_counts).tolist())
        states = [state[direction : direction + 1].to(dtype) for state in initial_state]
        block_outputs = []
        for shape, block in zip(shapes, blocks, strict=True):
            states = [state[:, : shape[1]].contiguous() for state in states]
            with torch.autocast("cpu", enabled=False):
                output, *states = torch.lstm(
                    block.unflatten(0, shape), states, weights, True, train=torch.is_grad_enabled(), **options
                )
            block_outputs.append(output.flatten(0, 1))
        direction_outputs.append(select_rows(torch.cat(block_outputs), indices))
    return torch.cat(direction_outputs, dim=1) if lstm.bidirectional else direction_outputs[0]


def _plan_blocks(active_counts: list[int], call_overhead: int) -> Iterator[tuple[int, int]]:
    """Cover the steps with (T, N) blocks. A block ends once its padding rows would exceed `call_overhead`."""
    step_count = 0
    sequence_count = active_counts[0]
    padding_count = 0
    for active_count in active_counts:
        padding_count += sequence_count - active_count
        if step_count and (padding_count > call_overhead or step_count * sequence_count >= MAX_BLOCK_ROWS):
            yield step_count, sequence_count
            step_count = 0
            sequence_count = active_count
            padding_count = 0
        step_count += 1
    yield step_count, sequence_count


def bind_stepwise(lstm: nn.LSTM, rows: Tensor, schedule: StepSchedule) -> BoundLayer:
    """Run all directions together in `LSTMRecurrence`. `rows` holds the input's first columns."""
    dtype = get_compute_dtype(get_weights(lstm)[0][0])
    weights = _cast_weights(lstm, dtype)
    time_major_indices = schedule.compute_time_major_indices()
    input_weights = [_split_columns(direction_weights[0], rows.shape[1]) for direction_weights in weights]

    def multiply_inputs(columns: Tensor, part_index: int, biases: list[Any]) -> Tensor:
        columns = columns.to(dtype)
        products = [
            nn.functional.linear(select_rows(columns, indices.argsort()), weight_parts[part_index], bias)
            for indices, weight_parts, bias in zip(time_major_indices, input_weights, biases, strict=True)
        ]
        return _stack_directions(products)

    bound_products = multiply_inputs(rows, 0, [direction[2] + direction[3] for direction in weights])
    recurrent_weights = _stack_directions([direction[1] for direction in weights])
    projections = _stack_directions([direction[4] for direction in weights]) if lstm.proj_size else None

    def run_layer(remaining_columns: Tensor | None) -> Tensor:
        products = bound_products
        if remaining_columns is not None:
            products = products + multiply_inputs(remaining_columns, 1, [None] * len(weights))
        with torch.autocast("cpu", enabled=False):
            states = LSTMRecurrence.apply(products, recurrent_weights, projections, schedule.active_counts.tolist())
        return torch.cat(_restore_row_order(states, time_major_indices), dim=1)

    return run_layer


def bind_fused(lstm: nn.LSTM, rows: Tensor, lengths: list[int]) -> BoundLayer:
    """Run an LSTM without a projection in the forest kernels. `rows` holds the input's first columns."""
    from distsyn.models.layers.kernels.forest_lstm import ForestLSTM, pack_weights

    input_weights, recurrent_weights, input_biases, recurrent_biases = zip(*get_weights(lstm), strict=True)
    dtype = get_compute_dtype(input_weights[0])
    weight_parts = _split_columns(torch.cat(input_weights).to(dtype), rows.shape[1])
    bias = (torch.cat(input_biases) + torch.cat(recurrent_biases)).to(dtype)
    bound_products = nn.functional.linear(rows.to(dtype), weight_parts[0], bias) if rows.shape[1] else bias
    packed_weights = pack_weights(list(recurrent_weights), dtype)

    # As a tree, a sequence is a chain in which each word's parent is the preceding word.
    positions = compute_positions(lengths)
    parents = np.where(positions > 0, np.arange(len(positions)) - 1, -1)
    traversals = [Traversal(positions, top_down=True)]
    if lstm.bidirectional:
        traversals.append(Traversal(np.repeat(lengths, lengths) - 1 - positions, top_down=False))
    schedule = build_forest_schedule(parents, traversals, rows.device)

    def run_layer(remaining_columns: Tensor | None) -> Tensor:
        if remaining_columns is None:
            products = bound_products.expand(len(rows), -1)
        else:
            products = torch.addmm(bound_products, remaining_columns.to(dtype), weight_parts[1].T)
        return ForestLSTM.apply(products, packed_weights, schedule, FORGET_GATE_INDEX)

    return run_layer


def run_fused_projected(lstms: list[nn.LSTM], inputs: list[Tensor], schedule: StepSchedule) -> list[Tensor]:
    """Run one unidirectional, projected LSTM for each direction of `schedule`, all in the same batched products."""
    from distsyn.models.layers.kernels.projected_lstm import ProjectedLSTM

    weights = zip(*(get_weights(lstm)[0] for lstm in lstms), strict=True)
    input_weights, recurrent_weights, input_biases, recurrent_biases, projections = weights
    dtype = get_compute_dtype(input_weights[0])
    time_major_indices = schedule.compute_time_major_indices()
    ordered_inputs = [
        select_rows(rows, indices.argsort()) for rows, indices in zip(inputs, time_major_indices, strict=True)
    ]
    operands = [
        torch.stack([tensor.to(dtype) for tensor in tensors])
        for tensors in (ordered_inputs, input_weights, recurrent_weights, projections)
    ]
    biases = (torch.stack(input_biases) + torch.stack(recurrent_biases)).float()
    states = ProjectedLSTM.apply(*operands, biases, schedule.active_counts.tolist())
    return _restore_row_order(states, time_major_indices)
