"""One-layer LSTMs over packed sequences of any lengths.

W is rows, S sequences, Z directions, D the input size and H the hidden size.
"""

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.data.batch import compute_positions
from distsyn.models.layers import kernels, lstm_routes
from distsyn.models.layers.lstm_routes import BoundLayer, LSTMState, build_step_schedule, select_rows

# With more weights than this in one direction, a CPU is faster step by step than in several calls of its fused kernel.
STEPWISE_WEIGHT_COUNT = 800_000
# The batch on which a kernel is compared with PyTorch's operators before its first use.
CHECK_LENGTHS = list(range(1, 33))
CHECK_INPUT_SIZE = 64


def run_lstm(
    lstm: nn.LSTM,
    rows: Tensor,
    sequence_indices: np.ndarray,
    positions: np.ndarray,
    initial_state: LSTMState | None = None,
) -> Tensor:
    """Run a one-layer LSTM with PyTorch's operators, and return its output for each row.

    Args:
        lstm: The weights.
        rows: [W, D] the inputs, in any order.
        sequence_indices: [W] each row's sequence.
        positions: [W] each row's position in its sequence.
        initial_state: The hidden and cell state that all sequences start from, [Z, 1, H] each. By default zeros.
    """
    direction_count = 1 + lstm.bidirectional
    schedule = build_step_schedule(sequence_indices, positions, direction_count)
    if initial_state is None:
        if not rows.is_cuda and _prefers_stepwise(lstm):
            return lstm_routes.bind_stepwise(lstm, rows, schedule)(None)
        initial_state = (
            rows.new_zeros(direction_count, 1, lstm.proj_size or lstm.hidden_size),
            rows.new_zeros(direction_count, 1, lstm.hidden_size),
        )
    hidden_state, cell_state = (state.expand(-1, schedule.active_counts[0], -1) for state in initial_state)
    run_route = lstm_routes.run_packed if rows.is_cuda else lstm_routes.run_blockwise
    return run_route(lstm, rows, schedule, (hidden_state, cell_state))


def _prefers_stepwise(lstm: nn.LSTM) -> bool:
    """The CPU's fused kernel has no projection."""
    weight_count = 4 * lstm.hidden_size * (lstm.input_size + lstm.hidden_size)
    return lstm.proj_size > 0 or weight_count > STEPWISE_WEIGHT_COUNT


def index_packed_rows(lengths: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sequence index and the position of each row of packed sequences."""
    return np.repeat(np.arange(len(lengths)), lengths), compute_positions(lengths)


class RaggedLSTM(nn.Module):
    """An LSTM layer from packed rows [W, D] to [W, Z * H], or to the projection size in place of H.

    Args:
        input_size: D.
        hidden_size: H.
        projection_size: The size that hidden states are projected to, or 0 for no projection.
        bidirectional: Whether to append the backward direction's state to each row.
    """

    training_flops: float = 0.0  # The trainer reads and resets it.

    def __init__(
        self, input_size: int, hidden_size: int, projection_size: int = 0, bidirectional: bool = False
    ) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, bidirectional=bidirectional, proj_size=projection_size)

    def forward(self, rows: Tensor, lengths: list[int]) -> Tensor:
        return self.bind_inputs(rows, lengths)(None)

    def bind_inputs(self, rows: Tensor, lengths: list[int]) -> BoundLayer:
        """Return a function that runs the layer, sharing the work that depends only on these arguments among calls.

        Args:
            rows: The first columns of the input: all, some or none. Each call supplies the remaining columns.
            lengths: The length of each packed sequence.
        """
        run_route = self._bind_route(rows, lengths)
        self.count_flops(len(rows), rows.shape[1], with_recurrence=False)

        def run_layer(remaining_columns: Tensor | None) -> Tensor:
            self.count_flops(len(rows), 0 if remaining_columns is None else remaining_columns.shape[1])
            return run_route(remaining_columns)

        return run_layer

    def _bind_route(self, rows: Tensor, lengths: list[int]) -> BoundLayer:
        lstm = self.lstm
        if not lstm.proj_size and _can_use_kernel(lstm, rows.device):
            return lstm_routes.bind_fused(lstm, rows, lengths)
        sequence_indices, positions = index_packed_rows(lengths)
        remaining_count = lstm.input_size - rows.shape[1]
        if remaining_count == 0:
            return lambda _: run_lstm(lstm, rows, sequence_indices, positions)
        if not rows.is_cuda and (rows.shape[1] > 0 or _prefers_stepwise(lstm)):
            schedule = build_step_schedule(sequence_indices, positions, 1 + lstm.bidirectional)
            return lstm_routes.bind_stepwise(lstm, rows, schedule)

        def run_on_whole_input(remaining_columns: Tensor | None) -> Tensor:
            """cuDNN and the CPU's fused kernel compute the input products themselves."""
            if remaining_columns is None:
                remaining_columns = rows.new_zeros(len(rows), remaining_count)
            return run_lstm(lstm, torch.cat([rows, remaining_columns], dim=1), sequence_indices, positions)

        return run_on_whole_input

    def count_flops(self, row_count: int, input_column_count: int, with_recurrence: bool = True) -> None:
        """Add the forward and backward products of `row_count` rows to `training_flops`."""
        lstm = self.lstm
        column_count = 4 * input_column_count
        if with_recurrence:
            column_count += 4 * (lstm.proj_size or lstm.hidden_size) + lstm.proj_size
        pass_count = 3 if torch.is_grad_enabled() else 1
        self.training_flops += 2 * pass_count * row_count * (1 + lstm.bidirectional) * lstm.hidden_size * column_count


class RaggedBiLSTM(RaggedLSTM):
    """[W, D] to [W, 2H]: each row's forward state, then its backward state."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size, bidirectional=True)


def run_opposite_directions(layers: list[RaggedLSTM], inputs: list[Tensor], lengths: list[int]) -> list[Tensor]:
    """Run two unidirectional layers with projections: the first from left to right, the second from right to left.

    Args:
        layers: The two layers, of equal sizes.
        inputs: [W, D] for each layer.
        lengths: The length of each packed sequence.
    """
    for layer, rows in zip(layers, inputs, strict=True):
        layer.count_flops(len(rows), rows.shape[1])
    lstms = [layer.lstm for layer in layers]
    return _run_lstm_pair(lstms, inputs, lengths, use_kernel=_can_use_kernel(lstms[0], inputs[0].device))


def _run_lstm_pair(lstms: list[nn.LSTM], inputs: list[Tensor], lengths: list[int], use_kernel: bool) -> list[Tensor]:
    sequence_indices, positions = index_packed_rows(lengths)
    schedule = build_step_schedule(sequence_indices, positions, direction_count=2)
    if use_kernel:
        return lstm_routes.run_fused_projected(lstms, inputs, schedule)
    directions = zip(lstms, inputs, schedule.steps, strict=True)
    return [run_lstm(lstm, rows, sequence_indices, steps) for lstm, rows, steps in directions]


def _can_use_kernel(lstm: nn.LSTM, device: torch.device) -> bool:
    dtype = lstm_routes.get_compute_dtype(next(lstm.parameters()))
    if lstm.proj_size:
        return kernels.is_usable(device, dtype, _compare_projected_kernel, lstm.hidden_size, lstm.proj_size)
    return kernels.is_usable(device, dtype, _compare_forest_kernel, lstm.hidden_size, lstm.bidirectional)


def _compare_forest_kernel(device: torch.device, hidden_size: int, bidirectional: bool) -> kernels.Comparison:
    lstm = nn.LSTM(CHECK_INPUT_SIZE, hidden_size, bidirectional=bidirectional, device=device)
    rows = torch.randn(sum(CHECK_LENGTHS), CHECK_INPUT_SIZE, device=device, requires_grad=True)
    return kernels.Comparison(
        lstm_routes.bind_fused(lstm, rows, CHECK_LENGTHS)(None),
        run_lstm(lstm, rows, *index_packed_rows(CHECK_LENGTHS)),
        [rows, *lstm.parameters()],
    )


def _compare_projected_kernel(device: torch.device, hidden_size: int, projection_size: int) -> kernels.Comparison:
    lstms = [nn.LSTM(CHECK_INPUT_SIZE, hidden_size, proj_size=projection_size, device=device) for _ in range(2)]
    rows = torch.randn(sum(CHECK_LENGTHS), CHECK_INPUT_SIZE, device=device, requires_grad=True)
    return kernels.Comparison(
        torch.cat(_run_lstm_pair(lstms, [rows, rows], CHECK_LENGTHS, use_kernel=True)),
        torch.cat(_run_lstm_pair(lstms, [rows, rows], CHECK_LENGTHS, use_kernel=False)),
        [rows, *lstms[0].parameters(), *lstms[1].parameters()],
    )


def gather_final_states(states: Tensor, lengths: list[int]) -> Tensor:
    """From a BiLSTM's [W, 2H] to [S, 2H]: each sequence's last forward state and its first backward state."""
    end_indices = np.cumsum(lengths)
    half_row_indices = np.stack([2 * (end_indices - 1), 2 * (end_indices - lengths) + 1], axis=1)
    return select_rows(states.reshape(2 * len(states), -1), half_row_indices.ravel()).view(len(lengths), -1)
