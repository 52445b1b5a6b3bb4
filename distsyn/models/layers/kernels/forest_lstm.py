"""A child-sum Tree-LSTM over a whole batch, in one kernel launch for the forward pass and one for the backward pass.

A sequence is a chain, so the same kernels run ordinary LSTMs. Each program computes one tile of nodes for one block of
hidden units. Programs take tiles in level order, and wait for the preceding level: see `group_counters`.

W is words, Z directions, H the hidden size, and P is H rounded up so that the operands of products are aligned.
Products use the inputs' dtype; cell states and gates are fp32. `forest_schedule` defines nodes, edges and groups.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from distsyn.models.layers.kernels.activations import compute_tanh
from distsyn.models.layers.kernels.forest_schedule import TILE_ROWS, ForestSchedule
from distsyn.models.layers.kernels.group_counters import (
    allocate_counters,
    draw_ticket,
    signal_completion,
    wait_for_group,
)

TILE_UNITS = 16
FORWARD_OPTIONS = {"block_bytes": 256, "num_warps": 4, "num_stages": 4}
BACKWARD_OPTIONS = {"block_bytes": 512, "num_warps": 4, "num_stages": 4}


@triton.jit
def _load_edge_range(offsets: tl.tensor, nodes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each node's first offset and its edge count."""
    first_offsets = tl.load(offsets + nodes, nodes >= 0, 0)
    return first_offsets, tl.load(offsets + nodes + 1, nodes >= 0, 0) - first_offsets


@triton.jit
def _accumulate_product(
    accumulator: tl.tensor,
    row_pointers: tl.tensor,
    row_mask: tl.tensor,
    column_pointers: tl.tensor,
    weight_stride: tl.constexpr,
    inner_size: tl.constexpr,
    block_size: tl.constexpr,
) -> tl.tensor:
    """Add the product of gathered rows [rows, 1] and weight columns [1, columns] to `accumulator`."""
    for start in range(0, inner_size, block_size):
        inner = start + tl.arange(0, block_size)
        row_block = tl.load(
            row_pointers + inner[None, :], row_mask & (inner < inner_size)[None, :], 0, cache_modifier=".cg"
        )
        weight_block = tl.load(column_pointers + inner[:, None] * weight_stride, (inner < inner_size)[:, None], 0)
        accumulator = tl.dot(row_block, weight_block, accumulator, input_precision="tf32x3")
    return accumulator


@triton.jit
def _run_forward(
    tile_nodes: tl.tensor,
    tile_groups: tl.tensor,
    group_sizes: tl.tensor,
    edge_sources: tl.tensor,
    incoming_offsets: tl.tensor,
    incoming_edges: tl.tensor,
    counters: tl.tensor,
    inputs: tl.tensor,  # [nodes, 4, H]
    weights: tl.tensor,  # [Z, 4, P, P]
    outputs: tl.tensor,  # [nodes, H]
    states: tl.tensor,  # [nodes, P]
    node_values: tl.tensor,  # [nodes, 4, P]; cell state, input gate, candidate, output gate
    edge_values: tl.tensor,  # [edges, 2, P]; forget gate, and the cell's derivative by its pre-activation
    direction_count: tl.constexpr,
    hidden_size: tl.constexpr,
    padded_size: tl.constexpr,
    forget_index: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_units: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    unit_blocks: tl.constexpr = padded_size // tile_units
    ticket = draw_ticket(counters)
    group = tl.load(tile_groups + ticket // unit_blocks)
    nodes = tl.load(tile_nodes + ticket // unit_blocks * tile_rows + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
    first_unit = ticket % unit_blocks * tile_units
    units = first_unit + tl.arange(0, tile_units)[None, :]
    unpadded = (nodes >= 0) & (units < hidden_size)

    input_pointers = inputs + nodes * 4 * hidden_size + units
    input_gate = tl.load(input_pointers, unpadded, 0).to(tl.float32)
    forget_input = tl.load(input_pointers + forget_index * hidden_size, unpadded, 0).to(tl.float32)
    candidate = tl.load(input_pointers + 2 * hidden_size, unpadded, 0).to(tl.float32)
    output_gate = tl.load(input_pointers + (4 - forget_index) * hidden_size, unpadded, 0).to(tl.float32)
    # The four gates of a unit are adjacent columns, so that one product computes them all.
    columns = tl.arange(0, 4 * tile_units)[None, :]
    weight_rows = (group % direction_count * 4 + columns % 4) * padded_size + first_unit + columns // 4
    first_offsets, degrees = _load_edge_range(incoming_offsets, nodes)
    max_degree = tl.max(degrees)
    edges = tl.load(incoming_edges + first_offsets, degrees > 0, 0).to(tl.int64)
    sources = tl.load(edge_sources + edges).to(tl.int64)
    previous_group = group - direction_count
    nan_on_timeout = wait_for_group(counters, previous_group, tl.load(group_sizes + previous_group) * unit_blocks)

    cell = tl.zeros([tile_rows, tile_units], tl.float32) + nan_on_timeout
    for slot in range(max_degree):
        has_edge = slot < degrees
        source_cell = tl.load(node_values + sources * 4 * padded_size + units, has_edge, 0, cache_modifier=".cg")
        product = tl.zeros([tile_rows, 4 * tile_units], tl.float32)
        product = _accumulate_product(
            product,
            states + sources * padded_size,
            has_edge,
            weights + weight_rows * padded_size,
            1,
            padded_size,
            block_size,
        )
        even_gates, odd_gates = tl.split(tl.reshape(product, [tile_rows, tile_units, 2, 2]))
        input_term, candidate_term = tl.split(even_gates)
        if forget_index == 1:
            forget_term, output_term = tl.split(odd_gates)
        else:
            output_term, forget_term = tl.split(odd_gates)
        input_gate += input_term
        candidate += candidate_term
        output_gate += output_term
        forget_gate = tl.sigmoid(forget_input + forget_term)
        cell += forget_gate * source_cell
        edge_pointers = edge_values + edges * 2 * padded_size + units
        tl.store(edge_pointers, forget_gate, has_edge)
        tl.store(edge_pointers + padded_size, source_cell * forget_gate * (1 - forget_gate), has_edge)
        edges = tl.load(incoming_edges + first_offsets + slot + 1, slot + 1 < degrees, 0).to(tl.int64)
        sources = tl.load(edge_sources + edges, slot + 1 < degrees, 0).to(tl.int64)

    input_gate = tl.sigmoid(input_gate)
    candidate = compute_tanh(candidate)
    output_gate = tl.sigmoid(output_gate)
    cell += input_gate * candidate
    state = output_gate * compute_tanh(cell)
    node_pointers = node_values + nodes * 4 * padded_size + units
    tl.store(states + nodes * padded_size + units, state, nodes >= 0)
    tl.store(node_pointers, cell, nodes >= 0)
    signal_completion(counters, group)
    tl.store(node_pointers + padded_size, input_gate, nodes >= 0)
    tl.store(node_pointers + 2 * padded_size, candidate, nodes >= 0)
    tl.store(node_pointers + 3 * padded_size, output_gate, nodes >= 0)
    tl.store(outputs + nodes * hidden_size + units, state, unpadded)


@triton.jit
def _run_backward(
    tile_nodes: tl.tensor,
    tile_groups: tl.tensor,
    group_sizes: tl.tensor,
    incoming_offsets: tl.tensor,
    incoming_edges: tl.tensor,
    outgoing_offsets: tl.tensor,
    outgoing_edges: tl.tensor,
    counters: tl.tensor,
    weights: tl.tensor,
    node_values: tl.tensor,
    edge_values: tl.tensor,
    grad_outputs: tl.tensor,  # [nodes, H]
    grad_inputs: tl.tensor,  # [nodes, 4, H]
    grad_products: tl.tensor,  # [edges, 4, P]; by the product of the weights and the edge's source state
    grad_source_cells: tl.tensor,  # [edges, P]
    direction_count: tl.constexpr,
    hidden_size: tl.constexpr,
    padded_size: tl.constexpr,
    forget_index: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_units: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    unit_blocks: tl.constexpr = padded_size // tile_units
    ticket = tl.num_programs(0) - 1 - draw_ticket(counters)
    group = tl.load(tile_groups + ticket // unit_blocks)
    nodes = tl.load(tile_nodes + ticket // unit_blocks * tile_rows + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
    units = ticket % unit_blocks * tile_units + tl.arange(0, tile_units)[None, :]
    unpadded = (nodes >= 0) & (units < hidden_size)

    node_pointers = node_values + nodes * 4 * padded_size + units
    cell_tanh = compute_tanh(tl.load(node_pointers, nodes >= 0, 0))
    input_gate = tl.load(node_pointers + padded_size, nodes >= 0, 0)
    candidate = tl.load(node_pointers + 2 * padded_size, nodes >= 0, 0)
    output_gate = tl.load(node_pointers + 3 * padded_size, nodes >= 0, 0)
    grad_state = tl.load(grad_outputs + nodes * hidden_size + units, unpadded, 0).to(tl.float32)
    weight_columns = weights + group % direction_count * 4 * padded_size * padded_size + units
    first_outgoing, out_degrees = _load_edge_range(outgoing_offsets, nodes)
    first_incoming, in_degrees = _load_edge_range(incoming_offsets, nodes)
    max_out_degree = tl.max(out_degrees)
    max_in_degree = tl.max(in_degrees)
    out_edges = tl.load(outgoing_edges + first_outgoing, out_degrees > 0, 0).to(tl.int64)
    in_edges = tl.load(incoming_edges + first_incoming, in_degrees > 0, 0).to(tl.int64)
    forget_gate = tl.load(edge_values + in_edges * 2 * padded_size + units, in_degrees > 0, 0)
    forget_derivative = tl.load(edge_values + (in_edges * 2 + 1) * padded_size + units, in_degrees > 0, 0)
    next_group = group + direction_count
    nan_on_timeout = wait_for_group(counters, next_group, tl.load(group_sizes + next_group) * unit_blocks)

    grad_cell = tl.zeros([tile_rows, tile_units], tl.float32) + nan_on_timeout
    for slot in range(max_out_degree):
        has_edge = slot < out_degrees
        grad_cell_term = tl.load(grad_source_cells + out_edges * padded_size + units, has_edge, 0, cache_modifier=".cg")
        gradient_rows = grad_products + out_edges * 4 * padded_size
        grad_state = _accumulate_product(
            grad_state, gradient_rows, has_edge, weight_columns, padded_size, 4 * padded_size, block_size
        )
        grad_cell += grad_cell_term
        out_edges = tl.load(outgoing_edges + first_outgoing + slot + 1, slot + 1 < out_degrees, 0).to(tl.int64)

    grad_cell += grad_state * output_gate * (1 - cell_tanh * cell_tanh)
    grad_input_gate = grad_cell * candidate * input_gate * (1 - input_gate)
    grad_candidate = grad_cell * input_gate * (1 - candidate * candidate)
    grad_output_gate = grad_state * cell_tanh * output_gate * (1 - output_gate)
    grad_forget_input = tl.zeros([tile_rows, tile_units], tl.float32)
    for slot in range(max_in_degree):
        has_edge = slot < in_degrees
        grad_forget_input += grad_cell * forget_derivative
        product_pointers = grad_products + in_edges * 4 * padded_size + units
        tl.store(product_pointers, grad_input_gate, has_edge)
        tl.store(product_pointers + forget_index * padded_size, grad_cell * forget_derivative, has_edge)
        tl.store(product_pointers + 2 * padded_size, grad_candidate, has_edge)
        tl.store(product_pointers + (4 - forget_index) * padded_size, grad_output_gate, has_edge)
        tl.store(grad_source_cells + in_edges * padded_size + units, grad_cell * forget_gate, has_edge)
        has_next_edge = slot + 1 < in_degrees
        in_edges = tl.load(incoming_edges + first_incoming + slot + 1, has_next_edge, 0).to(tl.int64)
        forget_gate = tl.load(edge_values + in_edges * 2 * padded_size + units, has_next_edge, 0)
        forget_derivative = tl.load(edge_values + (in_edges * 2 + 1) * padded_size + units, has_next_edge, 0)
    signal_completion(counters, group)

    input_pointers = grad_inputs + nodes * 4 * hidden_size + units
    tl.store(input_pointers, grad_input_gate, unpadded)
    tl.store(input_pointers + forget_index * hidden_size, grad_forget_input, unpadded)
    tl.store(input_pointers + 2 * hidden_size, grad_candidate, unpadded)
    tl.store(input_pointers + (4 - forget_index) * hidden_size, grad_output_gate, unpadded)


def pack_weights(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Stack each direction's recurrent weights [4H, H] into the kernels' layout, [Z, 4, P, P]."""
    stacked = torch.stack(weights).to(dtype).unflatten(1, (4, -1))
    padding = -stacked.shape[-1] % TILE_UNITS
    return nn.functional.pad(stacked, (0, padding, 0, padding)) if padding else stacked


def _launch(kernel: Any, options: Any, schedule: ForestSchedule, weights: Tensor, **arguments: Any) -> None:
    direction_count, _, padded_size, _ = weights.shape
    tables = {name: table for name, table in schedule._asdict().items() if name in kernel.arg_names}
    kernel[(len(schedule.tile_groups) * padded_size // TILE_UNITS,)](
        **tables,
        **arguments,
        counters=allocate_counters(schedule.group_sizes),
        weights=weights,
        direction_count=direction_count,
        padded_size=padded_size,
        tile_rows=TILE_ROWS,
        tile_units=TILE_UNITS,
        block_size=options["block_bytes"] // weights.itemsize,
        num_warps=options["num_warps"],
        num_stages=options["num_stages"],
        enable_fp_fusion=True,
    )


class ForestLSTM(torch.autograd.Function):
    """The recurrence, without the input products."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Tensor, schedule: ForestSchedule, forget_index: int) -> Tensor:
        """Return each word's states in all directions, [W, Z * H].

        Args:
            context: Autograd's context.
            inputs: [W, Z * 4H] the input products with their biases, in the dtype of `weights`.
            weights: The result of `pack_weights`.
            schedule: The forest.
            forget_index: 1 if the gates are in nn.LSTM's order (i, f, g, o), or 3 if they are (i, o, g, f).
        """
        direction_count, _, padded_size, _ = weights.shape
        node_count = len(inputs) * direction_count
        hidden_size = inputs.shape[1] // (4 * direction_count)
        outputs = inputs.new_empty(len(inputs), direction_count * hidden_size)
        states = inputs.new_empty(node_count, padded_size)
        node_values = inputs.new_empty(node_count, 4, padded_size, dtype=torch.float32)
        edge_values = inputs.new_empty(node_count, 2, padded_size, dtype=torch.float32)
        context.constants = {"hidden_size": hidden_size, "forget_index": forget_index}
        context.schedule = schedule
        _launch(
            _run_forward,
            FORWARD_OPTIONS,
            schedule,
            weights,
            inputs=inputs.contiguous(),
            outputs=outputs,
            states=states,
            node_values=node_values,
            edge_values=edge_values,
            **context.constants,
        )
        context.save_for_backward(weights, states, node_values, edge_values)
        return outputs

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        weights, states, node_values, edge_values = context.saved_tensors
        direction_count, _, padded_size, _ = weights.shape
        word_count, output_size = grad_outputs[0].shape
        grad_inputs = states.new_empty(word_count, 4 * output_size)
        grad_products = states.new_zeros(word_count, direction_count, 4 * padded_size)  # Stays zero for a root.
        _launch(
            _run_backward,
            BACKWARD_OPTIONS,
            context.schedule,
            weights,
            node_values=node_values,
            edge_values=edge_values,
            grad_outputs=grad_outputs[0].contiguous(),
            grad_inputs=grad_inputs,
            grad_products=grad_products,
            grad_source_cells=torch.empty_like(states, dtype=torch.float32),
            **context.constants,
        )
        source_states = states.index_select(0, context.schedule.edge_sources).view(word_count, direction_count, -1)
        grad_weights = torch.bmm(grad_products.permute(1, 2, 0), source_states.transpose(0, 1))
        return grad_inputs, grad_weights.view_as(weights), None, None
