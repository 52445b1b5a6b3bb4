"""The bidirectional child-sum Tree-LSTM, computed one level of the whole batch at a time.

A node's predecessors are its children in the bottom-up direction, and its parent in the top-down one. W is words,
E edges and H the hidden size. Equation numbers refer to the communication paper.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distsyn.data.batch import PackedWords, upload_array
from distsyn.models.layers import kernels
from distsyn.models.layers.kernels.forest_schedule import ForestSchedule, Traversal, build_forest_schedule
from distsyn.models.layers.lstm_recurrence import activate_gates, compute_tanh, sigmoid_backward, tanh_backward
from distsyn.models.layers.lstm_routes import get_compute_dtype

ROW_MULTIPLE = 16
FORGET_GATE_INDEX = 3  # The gates are stored in the order i, o, u, f.
CHECK_WORD_COUNT = 500  # Of the tree on which the kernel is compared with PyTorch's operators before its first use.

type BoundCell = Callable[[Tensor], Tensor]  # From the input products to the states.


class Level(NamedTuple):
    nodes: slice
    incoming_edges: slice  # Empty in the first level.


class LevelSchedule(NamedTuple):
    """One direction. Nodes are the words sorted by level, and edges are sorted by target."""

    word_indices: Tensor  # [W]; of each node
    node_indices: Tensor  # [W]; of each word
    sources: Tensor  # [E]
    targets: Tensor  # [E]
    levels: list[Level]


def _list_edges(parents: np.ndarray, top_down: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the source word and the target word of each edge."""
    children = np.flatnonzero(parents >= 0)
    return (parents[children], children) if top_down else (children, parents[children])


def build_traversal(parents: np.ndarray, top_down: bool) -> Traversal:
    """Compute each word's level from `parents` [W], in which a root has -1."""
    sources, targets = _list_edges(parents, top_down)
    levels = np.zeros(len(parents), int)
    reached = np.ones(len(parents), bool)
    # In a forest, following the edges n times reaches exactly the nodes of level n or higher.
    for _ in range(len(parents)):
        reached = np.bincount(targets[reached[sources]], minlength=len(parents)) > 0
        if not reached.any():
            return Traversal(levels, top_down)
        levels += reached
    raise ValueError("The head indices contain a cycle, so they do not form a tree.")


def build_level_schedule(parents: np.ndarray, traversal: Traversal, device: torch.device) -> LevelSchedule:
    """Sort the words and edges of `parents` by the levels of `traversal`."""
    word_indices = traversal.levels.argsort(kind="stable")
    node_indices = word_indices.argsort()
    sources, targets = (node_indices[words] for words in _list_edges(parents, traversal.top_down))
    edge_order = targets.argsort(kind="stable")
    sources = sources[edge_order]
    targets = targets[edge_order]
    node_offsets = np.append(0, np.bincount(traversal.levels).cumsum())
    ranges = zip(pairwise(node_offsets.tolist()), pairwise(targets.searchsorted(node_offsets).tolist()), strict=True)
    return LevelSchedule(
        upload_array(word_indices, device),
        upload_array(node_indices, device),
        upload_array(sources, device),
        upload_array(targets, device),
        [Level(slice(*node_range), slice(*edge_range)) for node_range, edge_range in ranges],
    )


type TreeSchedule = ForestSchedule | list[LevelSchedule]  # Both directions, for the kernel or for `TreeRecurrence`.


def _build_tree_schedule(parents: np.ndarray, device: torch.device, use_kernel: bool) -> TreeSchedule:
    traversals = [build_traversal(parents, top_down) for top_down in (False, True)]
    if use_kernel:
        return build_forest_schedule(parents, traversals, device)
    return [build_level_schedule(parents, traversal, device) for traversal in traversals]


def _pad_rows(rows: Tensor) -> Tensor:
    """Append zero rows so that shapes repeat. For 16 bits, a CPU compiles a kernel for each new shape of product."""
    if rows.is_cpu and rows.itemsize == 2 and len(rows) > ROW_MULTIPLE:
        return torch.cat([rows, rows.new_zeros(-len(rows) % ROW_MULTIPLE, rows.shape[1])])
    return rows


def _multiply_rows(rows: Tensor, weight: Tensor) -> Tensor:
    return (_pad_rows(rows.to(weight.dtype)) @ weight)[: len(rows)]


class TreeRecurrence(torch.autograd.Function):
    """One direction in PyTorch operators, tuned for CPUs.

    Autograd would copy all earlier states at each level, and accumulate a whole weight gradient at each.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, schedule: LevelSchedule) -> Tensor:
        """From the input products [W, 4H] of the gates i, o, u and f, and U [4H, H], to the states [W, H]."""
        word_indices, node_indices, sources, targets, levels = schedule
        hidden_size = weight.shape[1]
        node_weight, edge_weight = weight.split(3 * hidden_size)
        node_inputs, forget_inputs = inputs.index_select(0, word_indices).split(3 * hidden_size, dim=1)
        gates = node_inputs.to(torch.float32, copy=True)  # [W, 3H]
        forget_gates = forget_inputs[targets].float()  # [E, H]
        cells, cell_tanhs, state_sums = gates.new_zeros(3, len(inputs), hidden_size)
        states = torch.empty_like(cells, dtype=inputs.dtype)
        for nodes, edges in levels:
            level_gates = gates[nodes]
            if nodes.start > 0:
                source_states = states.index_select(0, sources[edges])
                state_sums.index_add_(0, targets[edges], source_states.float())  # Eq. 8
                level_gates.add_(_multiply_rows(state_sums[nodes], node_weight.T))
                forget_gate = forget_gates[edges].add_(_multiply_rows(source_states, edge_weight.T)).sigmoid_()
                cells.index_add_(0, targets[edges], forget_gate * cells.index_select(0, sources[edges]))
            input_gate, output_gate, candidate = level_gates.chunk(3, dim=1)
            activate_gates(level_gates, candidate)
            cell = cells[nodes].addcmul_(input_gate, candidate)  # Eq. 13
            states[nodes] = output_gate * compute_tanh(cell, out=cell_tanhs[nodes])
        context.save_for_backward(gates, forget_gates, cells, cell_tanhs, state_sums, states, weight)
        context.schedule = schedule
        return states.index_select(0, node_indices)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        gates, forget_gates, cells, cell_tanhs, state_sums, states, weight = context.saved_tensors
        word_indices, node_indices, sources, targets, levels = context.schedule
        hidden_size = weight.shape[1]
        node_weight, edge_weight = weight.split(3 * hidden_size)
        input_gates, output_gates, candidates = gates.chunk(3, dim=1)
        # A gate's gradient is its derivative, which is known for all levels, times the gradient of the cell or state.
        input_gate_derivatives = sigmoid_backward(candidates, input_gates)
        output_gate_derivatives = sigmoid_backward(cell_tanhs, output_gates)
        candidate_derivatives = tanh_backward(input_gates, candidates)
        cell_derivatives = tanh_backward(output_gates, cell_tanhs)
        grad_forget_gates = sigmoid_backward(cells.index_select(0, sources), forget_gates)  # Completed in the loop.
        grad_states = grad_outputs[0].index_select(0, word_indices).float()
        grad_cells = torch.zeros_like(cells)
        grad_inputs = states.new_empty(len(states), 4 * hidden_size)
        grad_gates, grad_forget_inputs = grad_inputs.split(3 * hidden_size, dim=1)
        for nodes, edges in reversed(levels):
            grad_cell = grad_cells[nodes].addcmul_(grad_states[nodes], cell_derivatives[nodes])
            grad_input_gate, grad_output_gate, grad_candidate = grad_gates[nodes].chunk(3, dim=1)
            grad_input_gate.copy_(input_gate_derivatives[nodes] * grad_cell)
            grad_output_gate.copy_(output_gate_derivatives[nodes] * grad_states[nodes])
            grad_candidate.copy_(candidate_derivatives[nodes] * grad_cell)
            if nodes.start > 0:
                grad_target_cells = grad_cells.index_select(0, targets[edges])
                grad_sums = _multiply_rows(grad_gates[nodes], node_weight)
                grad_forget_gate = grad_forget_gates[edges].mul_(grad_target_cells)
                grad_source_states = _multiply_rows(grad_forget_gate, edge_weight).float()
                grad_source_states.add_(grad_sums.index_select(0, targets[edges] - nodes.start))
                grad_states.index_add_(0, sources[edges], grad_source_states)
                grad_cells.index_add_(0, sources[edges], grad_target_cells.mul_(forget_gates[edges]))
        grad_forget_inputs.copy_(torch.zeros_like(cells).index_add_(0, targets, grad_forget_gates))
        later_nodes = slice(levels[0].nodes.stop, None)
        grad_node_weight = _pad_rows(grad_gates[later_nodes]).T @ _pad_rows(state_sums[later_nodes].to(weight.dtype))
        grad_edge_weight = _pad_rows(grad_forget_gates.to(weight.dtype)).T @ _pad_rows(states.index_select(0, sources))
        return grad_inputs.index_select(0, node_indices), torch.cat([grad_node_weight, grad_edge_weight]), None


def run_tree_recurrence(inputs: Tensor, weight: Tensor, schedule: LevelSchedule) -> Tensor:
    """Apply `TreeRecurrence` in the dtype of `inputs`."""
    with torch.autocast("cuda" if inputs.is_cuda else "cpu", enabled=False):
        return TreeRecurrence.apply(inputs, weight.to(inputs.dtype), schedule)


class TreeLSTMCell(nn.Module):
    """Eq. 8 to 15: from the input products of both directions, [W, 8H], to each word's bottom-up and top-down state.

    Args:
        hidden_size: H.
    """

    training_flops: float = 0.0  # The trainer reads and resets it.

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.product_size = 8 * hidden_size
        bound = hidden_size**-0.5
        self.weights = nn.ParameterList(
            torch.empty(4 * hidden_size, hidden_size).uniform_(-bound, bound) for _ in range(2)
        )

    def build_schedule(self, words: PackedWords) -> TreeSchedule:
        """Index the trees of `words` for `bind_schedule`. All layers share the result."""
        device = words.heads.device
        use_kernel = kernels.is_usable(device, get_compute_dtype(self.weights[0]), _compare_kernel, self.hidden_size)
        return _build_tree_schedule(words.host_heads - 1, device, use_kernel)

    def bind_schedule(self, schedule: TreeSchedule) -> BoundCell:
        """Return the recurrence over the trees of `schedule`."""
        run_route = self._bind_stepwise(schedule) if isinstance(schedule, list) else self._bind_fused(schedule)

        def run_cell(products: Tensor) -> Tensor:
            self.training_flops += 6 * products.numel() * self.hidden_size
            return run_route(products)

        return run_cell

    def _bind_stepwise(self, schedules: list[LevelSchedule]) -> BoundCell:
        def run_directions(products: Tensor) -> Tensor:
            directions = zip(products.chunk(2, dim=1), self.weights, schedules, strict=True)
            return torch.cat([run_tree_recurrence(*direction) for direction in directions], dim=1)

        return run_directions

    def _bind_fused(self, schedule: ForestSchedule) -> BoundCell:
        from distsyn.models.layers.kernels.forest_lstm import ForestLSTM, pack_weights

        weights = pack_weights(list(self.weights), get_compute_dtype(self.weights[0]))
        return lambda products: ForestLSTM.apply(products, weights, schedule, FORGET_GATE_INDEX)


def _compare_kernel(device: torch.device, hidden_size: int) -> kernels.Comparison:
    cell = TreeLSTMCell(hidden_size).to(device)
    parents = (np.arange(CHECK_WORD_COUNT) - 1) // 3  # A ternary tree.
    products = torch.randn(CHECK_WORD_COUNT, cell.product_size, device=device, requires_grad=True)
    kernel_output, reference_output = (
        cell.bind_schedule(_build_tree_schedule(parents, device, use_kernel))(products.to(get_compute_dtype(products)))
        for use_kernel in (True, False)
    )
    return kernels.Comparison(kernel_output, reference_output, [products, *cell.parameters()])
