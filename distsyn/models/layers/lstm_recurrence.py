"""An LSTM's recurrence in PyTorch operators, one step at a time, with a hand-written backward pass. Tuned for CPUs.

Rows are in time-major order, longest sequence first. W is rows, Z directions, H the hidden size, and R the state size:
H, or the projection size.
"""

from typing import Any

import torch
from torch import Tensor

sigmoid_backward = torch.ops.aten.sigmoid_backward
tanh_backward = torch.ops.aten.tanh_backward


def gather_previous_rows(rows: Tensor, active_counts: list[int]) -> Tensor:
    """For each of `rows` [Z, W, D] after the first step, return the preceding row of its sequence."""
    steps = zip(rows.split(active_counts, 1), [*active_counts[1:], 0], strict=True)
    return torch.cat([step_rows[:, :next_count] for step_rows, next_count in steps], dim=1)


def compute_tanh(values: Tensor, out: Tensor) -> Tensor:
    """Write tanh(x) = 2 sigmoid(2x) - 1 to `out`. On a CPU, sigmoid is several times faster than tanh."""
    return torch.mul(values, 2, out=out).sigmoid_().mul_(2).sub_(1)


def activate_gates(gates: Tensor, candidate: Tensor) -> None:
    """In place, apply tanh to `candidate`, which is a view of `gates`, and sigmoid to the rest of `gates`."""
    candidate.mul_(2)
    gates.sigmoid_()
    candidate.mul_(2).sub_(1)


def _multiply_batches(rows: Tensor, weights: Tensor) -> Tensor:
    """Return `rows @ weights`. For a single direction, mm is faster than bmm."""
    return rows @ weights if len(rows) > 1 else (rows[0] @ weights[0])[None]


class LSTMRecurrence(torch.autograd.Function):
    """Computes each weight gradient in one product, where autograd would accumulate a whole gradient at every step."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, recurrent_weights: Tensor, projections: Tensor | None, active_counts: list[int]
    ) -> Tensor:
        """Return the states, [Z, W, R]. Every sequence starts from zero states.

        Args:
            context: Autograd's context.
            inputs: [Z, W, 4H] the input products with their biases.
            recurrent_weights: [Z, 4H, R].
            projections: [Z, R, H], or None.
            active_counts: The number of sequences at each step.
        """
        gates = torch.empty_like(inputs, dtype=torch.float32)
        cells, cell_tanhs = gates.new_empty(2, *inputs.shape[:2], inputs.shape[2] // 4)
        hidden_states = torch.empty_like(cells, dtype=inputs.dtype)
        step_states: list[Tensor] = []
        cell = torch.zeros_like(cells[:, : active_counts[0]])
        buffers = (inputs, gates, cells, cell_tanhs, hidden_states)
        steps = zip(active_counts, *(buffer.split(active_counts, 1) for buffer in buffers), strict=True)
        for active_count, step_inputs, step_gates, next_cell, cell_tanh, hidden_state in steps:
            if step_states:
                product = _multiply_batches(step_states[-1][:, :active_count], recurrent_weights.mT)
                step_gates.copy_(product.add_(step_inputs))
            else:
                step_gates.copy_(step_inputs)
            input_gate, forget_gate, candidate, output_gate = step_gates.chunk(4, dim=2)
            activate_gates(step_gates, candidate)
            cell = torch.mul(forget_gate, cell[:, :active_count], out=next_cell).addcmul_(input_gate, candidate)
            hidden_state.copy_(output_gate * compute_tanh(cell, out=cell_tanh))
            step_states.append(hidden_state if projections is None else _multiply_batches(hidden_state, projections.mT))
        states = hidden_states if projections is None else torch.cat(step_states, dim=1)
        context.save_for_backward(gates, cells, cell_tanhs, hidden_states, states, recurrent_weights, projections)
        context.active_counts = active_counts
        return states

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        gates, cells, cell_tanhs, hidden_states, states, recurrent_weights, projections = context.saved_tensors
        active_counts = context.active_counts
        _, forget_gates, _, output_gates = gates.chunk(4, dim=2)
        gate_derivatives = _compute_gate_derivatives(gates, cells, cell_tanhs, active_counts)
        derivatives_by_gate = gate_derivatives.unflatten(2, (4, -1)).movedim(2, 0)  # [4, Z, W, H]
        grad_states = grad_outputs[0].clone()
        grad_inputs = torch.empty_like(gates, dtype=states.dtype)
        grad_cells = torch.zeros_like(cells[:, : active_counts[0]])
        grad_next_inputs = None
        buffers = (
            grad_states,
            grad_inputs,
            gate_derivatives,
            derivatives_by_gate[:3],
            derivatives_by_gate[3],
            tanh_backward(output_gates, cell_tanhs),
            forget_gates,
        )
        steps = zip(*(buffer.split(active_counts, -2)[::-1] for buffer in buffers), strict=True)
        for grad_state, grad_input, all_gates, cell_gates, output_gate, cell_derivative, forget_gate in steps:
            if grad_next_inputs is not None:
                grad_state[:, : grad_next_inputs.shape[1]].add_(_multiply_batches(grad_next_inputs, recurrent_weights))
            grad_hidden = (grad_state if projections is None else _multiply_batches(grad_state, projections)).float()
            grad_cell = grad_cells[:, : grad_hidden.shape[1]].addcmul_(grad_hidden, cell_derivative)
            # These two views of `all_gates` turn its derivatives into gradients.
            cell_gates.mul_(grad_cell)
            output_gate.mul_(grad_hidden)
            grad_next_inputs = grad_input.copy_(all_gates)
            grad_cell.mul_(forget_gate)
        previous_states = gather_previous_rows(states, active_counts)
        grad_recurrent_weights = _multiply_batches(grad_inputs[:, active_counts[0] :].mT, previous_states)
        grad_projections = None if projections is None else _multiply_batches(grad_states.mT, hidden_states)
        return grad_inputs, grad_recurrent_weights, grad_projections, None


def _compute_gate_derivatives(gates: Tensor, cells: Tensor, cell_tanhs: Tensor, active_counts: list[int]) -> Tensor:
    """Differentiate by each gate's pre-activation: the cell state for the first three, the hidden state for the last.

    None of these depends on a gradient, so all steps are computed at once. The result is [Z, W, 4H].
    """
    input_gates, forget_gates, candidates, output_gates = gates.chunk(4, dim=2)
    derivatives = torch.empty_like(gates)
    by_input_gate, by_forget_gate, by_candidate, by_output_gate = derivatives.chunk(4, dim=2)
    later_rows = slice(active_counts[0], None)
    previous_cells = gather_previous_rows(cells, active_counts)
    sigmoid_backward.grad_input(candidates, input_gates, grad_input=by_input_gate)
    by_forget_gate[:, : active_counts[0]] = 0
    sigmoid_backward.grad_input(previous_cells, forget_gates[:, later_rows], grad_input=by_forget_gate[:, later_rows])
    tanh_backward.grad_input(input_gates, candidates, grad_input=by_candidate)
    sigmoid_backward.grad_input(cell_tanhs, output_gates, grad_input=by_output_gate)
    return derivatives
