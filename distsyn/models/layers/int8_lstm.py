"""One-layer LSTMs with int8 products, for inference.

W is rows, N sequences, Z directions, D the input size and H the hidden size.

torch's exp2 is about twice as fast as its sigmoid, and six times as fast as its tanh. So the activations are

    sigmoid(x) = 1 / (1 + exp2(SIGMOID_SCALE * x))
    tanh(x) = 2 / (1 + exp2(TANH_SCALE * x)) - 1

and the scales are folded into the weights and the cell state.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.models.layers.int8_linear import MAX_LEVEL, Int8Matrix, quantize_rows, quantize_unit_values
from distsyn.models.layers.lstm import index_packed_rows
from distsyn.models.layers.lstm_routes import LSTMState, build_step_schedule, get_weights, select_rows

SIGMOID_SCALE = -math.log2(math.e)
TANH_SCALE = 2 * SIGMOID_SCALE
GATE_SCALES = (SIGMOID_SCALE, SIGMOID_SCALE, TANH_SCALE, SIGMOID_SCALE)  # nn.LSTM's gates are i, f, g and o.
# An operator would convert a Python number to a tensor in every call.
_ZERO = torch.tensor(0.0)
_HALF = torch.tensor(0.5)
_ONE = torch.tensor(1.0)

# Adds the input products of a slice of the time-major rows to those rows' gates [N, 4H], in place.
type InputAdder = Callable[[Tensor, slice], None]


def _scale_gates(values: Tensor) -> Tensor:
    """Return `values` [4H, ...] with each gate's rows multiplied by its scale."""
    return torch.cat([scale * rows for scale, rows in zip(GATE_SCALES, values.detach().chunk(4), strict=True)])


class _Recurrence:
    """One direction of an LSTM, without the input products. `weights` is that direction's list in `nn.LSTM`."""

    def __init__(self, weights: list[Tensor]) -> None:
        _, self.weight, input_bias, recurrent_bias = (weight.detach() for weight in weights)
        self.bias = input_bias + recurrent_bias
        self.matrix = Int8Matrix(_scale_gates(self.weight) / MAX_LEVEL, _scale_gates(self.bias))

    def compute_states(self, add_inputs: InputAdder, active_counts: list[int], initial_state: LSTMState) -> Tensor:
        """Return the time-major hidden states [W, H], given each step's sequence count and a state of [H] each."""
        hidden_state, cell_state = initial_state
        states = torch.empty(sum(active_counts), len(hidden_state))
        # A learned initial state may be outside [-1, 1], so its product is in fp32.
        gates = _scale_gates(torch.addmv(self.bias, self.weight, hidden_state)).repeat(active_counts[0], 1)
        cells = (TANH_SCALE * cell_state).repeat(active_counts[0], 1)
        rows = slice(0, 0)
        for active_count in active_counts:
            if rows.stop:
                previous_states = states[rows.start : rows.start + active_count]
                gates = self.matrix.multiply_levels(quantize_unit_values(previous_states))
            rows = slice(rows.stop, rows.stop + active_count)
            add_inputs(gates, rows)
            input_divisors, forget_divisors, candidate_divisors, output_divisors = gates.exp2_().add_(_ONE).chunk(4, 1)
            half_candidates = candidate_divisors.reciprocal_().sub_(_HALF)
            cells = cells[:active_count].div_(forget_divisors)
            cells.addcdiv_(half_candidates, input_divisors, value=2 * TANH_SCALE)
            half_outputs = cells.exp2().add_(_ONE).reciprocal_().sub_(_HALF)
            torch.addcdiv(_ZERO, half_outputs, output_divisors, value=2, out=states[rows])
        return states


class _QuantizedLSTM(nn.Module):
    """Runs the recurrences of `lstm`, which has biases and no projection. A subclass supplies the input products."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.recurrences = [_Recurrence(weights) for weights in get_weights(lstm)]
        self.zero_state = torch.zeros(len(self.recurrences), 1, lstm.hidden_size)

    def forward(self, rows: Tensor, lengths: list[int]) -> Tensor:
        return self.run_sequences(rows, *index_packed_rows(lengths))

    @torch.no_grad()
    def run_sequences(
        self, rows: Tensor, sequence_indices: np.ndarray, positions: np.ndarray, initial_state: LSTMState | None = None
    ) -> Tensor:
        """Return the output [W, Z * H]. The arguments are those of `run_lstm`."""
        schedule = build_step_schedule(sequence_indices, positions, len(self.recurrences))
        time_major_indices = schedule.compute_time_major_indices()
        hidden_states, cell_states = initial_state or (self.zero_state, self.zero_state)
        input_adders = self._bind_inputs(rows, [indices.argsort() for indices in time_major_indices])
        outputs = []
        for direction, add_inputs in enumerate(input_adders):
            direction_state = hidden_states[direction, 0], cell_states[direction, 0]
            recurrence = self.recurrences[direction]
            states = recurrence.compute_states(add_inputs, schedule.active_counts.tolist(), direction_state)
            outputs.append(select_rows(states, time_major_indices[direction]))
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def _bind_inputs(self, rows: Tensor, row_orders: list[np.ndarray]) -> Iterator[InputAdder]:
        """Yield each direction's adder. `row_orders` has each direction's row indices in time-major order."""
        raise NotImplementedError


class Int8LSTM(_QuantizedLSTM):
    """Replaces the `RaggedLSTM` whose weights are `lstm`. Its input rows are [W, D]."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__(lstm)
        self.input_matrices = [Int8Matrix(_scale_gates(weights[0])) for weights in get_weights(lstm)]

    def _bind_inputs(self, rows: Tensor, row_orders: list[np.ndarray]) -> Iterator[InputAdder]:
        def add_products(products: Tensor, scales: Tensor, gates: Tensor, step_rows: slice) -> None:
            gates.addcmul_(products[step_rows], scales[step_rows])

        levels, scales = quantize_rows(rows)
        for matrix, row_order in zip(self.input_matrices, row_orders, strict=True):
            products = matrix.multiply_levels(select_rows(levels, row_order))
            yield partial(add_products, products, select_rows(scales, row_order))


class Int8EmbeddingLSTM(_QuantizedLSTM):
    """`lstm` over a small `embedding`, whose input products are precomputed in fp32. Its input rows are ids [W]."""

    def __init__(self, embedding: nn.Embedding, lstm: nn.LSTM) -> None:
        super().__init__(lstm)
        vectors = embedding.weight.detach()
        self.product_tables = [vectors @ _scale_gates(weights[0]).T for weights in get_weights(lstm)]

    def _bind_inputs(self, rows: Tensor, row_orders: list[np.ndarray]) -> Iterator[InputAdder]:
        def add_products(table: Tensor, ids: Tensor, gates: Tensor, step_rows: slice) -> None:
            gates.add_(table.index_select(0, ids[step_rows]))

        for table, row_order in zip(self.product_tables, row_orders, strict=True):
            yield partial(add_products, table, select_rows(rows, row_order))
