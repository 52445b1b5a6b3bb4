"""The papers' encoders, one word at a time, exactly as their equations read. They use the weights of distsyn's modules.

They are the references in the tests and the slowest peers in the benchmarks. A sentence's heads are 1-based.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

type Vectors = Sequence[Tensor]


def run_lstm(inputs: Vectors, weights: Vectors) -> Tensor:
    """Run one direction of nn.LSTM, given its entry in `all_weights`."""
    input_weight, recurrent_weight, input_bias, recurrent_bias, *projection = weights
    state = input_weight.new_zeros(recurrent_weight.shape[1])
    cell = input_weight.new_zeros(len(input_weight) // 4)
    states = []
    for vector in inputs:
        gates = input_weight @ vector + input_bias + recurrent_weight @ state + recurrent_bias
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        state = output_gate.sigmoid() * cell.tanh()
        if projection:
            state = projection[0] @ state
        states.append(state)
    return torch.stack(states)


def run_bilstm(inputs: Vectors, lstm: Any) -> Tensor:
    """DSE eq. 6."""
    forward_weights, backward_weights = lstm.all_weights
    return torch.cat([run_lstm(inputs, forward_weights), run_lstm(inputs[::-1], backward_weights).flip(0)], dim=1)


def run_tree_lstm(products: Vectors, weight: Tensor, predecessors: Sequence[Sequence[int]]) -> list[Tensor]:
    """The communication paper's eq. 8 to 14 in one direction, from each word's W x + b."""
    results: dict[int, tuple[Tensor, Tensor]] = {}
    input_weight, output_weight, candidate_weight, forget_weight = weight.chunk(4)

    def compute_node(node: int) -> tuple[Tensor, Tensor]:
        if node not in results:
            sources = [compute_node(source) for source in predecessors[node]]
            input_term, output_term, candidate_term, forget_term = products[node].chunk(4)
            state_sum = sum((state for state, _ in sources), torch.zeros_like(input_term))
            input_gate = (input_term + input_weight @ state_sum).sigmoid()
            cell = input_gate * (candidate_term + candidate_weight @ state_sum).tanh()
            for source_state, source_cell in sources:
                cell = cell + (forget_term + forget_weight @ source_state).sigmoid() * source_cell
            results[node] = (output_term + output_weight @ state_sum).sigmoid() * cell.tanh(), cell
        return results[node]

    return [compute_node(node)[0] for node in range(len(products))]


def list_dependents(heads: Sequence[int]) -> list[list[int]]:
    """Return the 0-based indices of each word's dependents."""
    dependents: list[list[int]] = [[] for _ in heads]
    for word, head in enumerate(heads):
        if head:
            dependents[head - 1].append(word)
    return dependents


def run_tree_layers(
    layers: Any, vectors: Vectors, heads: Sequence[int], messages: Vectors | None = None
) -> list[Tensor]:
    """Eq. 8 to 17, with the weights of a `TreeLayers`."""
    dependents = list_dependents(heads)
    parents = [[head - 1] if head else [] for head in heads]
    states = list(vectors)
    for layer_index, (linear, cell) in enumerate(zip(layers.inputs, layers.cells, strict=True)):
        products = [linear(state) for state in states]
        if messages and layer_index == 0:
            products = [product + layers.message(message) for product, message in zip(products, messages, strict=True)]
        first_halves, second_halves = zip(*(product.chunk(2) for product in products), strict=True)
        if hasattr(cell, "weights"):
            bottom_up_states = run_tree_lstm(first_halves, cell.weights[0], dependents)
            top_down_states = run_tree_lstm(second_halves, cell.weights[1], parents)
            states = [torch.cat(pair) for pair in zip(bottom_up_states, top_down_states, strict=True)]
        else:  # Eq. 16 and 17
            neighbourhoods = [[word, *dependents[word], *parents[word]] for word in range(len(heads))]
            states = [
                torch.stack([first_halves[word] * second_halves[word].sigmoid() for word in words]).sum(0).relu()
                for words in neighbourhoods
            ]
    return states


def run_communication(
    model: Any, vectors: Vectors, heads: Sequence[int], round_count: int, local: bool = True
) -> Tensor:
    """Eq. 18 to 28, with the weights of a `Communication`."""
    dependents = list_dependents(heads)
    word_indices = range(len(vectors))

    def run_encoders(messages: Sequence[Vectors] | None) -> tuple[Tensor, Tensor]:
        zeros = vectors[0].new_zeros(len(vectors), model.sequence[0].lstm.input_size - len(vectors[0]))
        states = torch.cat([torch.stack(list(vectors)), torch.stack(list(messages[0])) if messages else zeros], dim=1)
        for layer in model.sequence:
            states = layer.lstm(states)[0]
        return states, torch.stack(run_tree_layers(model.tree, vectors, heads, messages[1] if messages else None))

    def compute_message(side: int, word: int) -> Tensor:
        neighbours = [sequence_states[index] for index in (word - 1, word + 1) if index in word_indices]
        neighbours.append(tree_states[word] if side == 0 else sequence_states[word])
        if heads[word]:
            neighbours.append(tree_states[heads[word] - 1])
        left_dependents = [index for index in dependents[word] if index < word]
        right_dependents = [index for index in dependents[word] if index > word]
        neighbours += [tree_states[indices].mean(0) for indices in (left_dependents, right_dependents) if indices]
        attention = model.attention[side]
        query = attention.query((sequence_states, tree_states)[side][word])
        scores = torch.cat([attention.score((attention.key(state) + query).tanh()) for state in neighbours])
        return scores.softmax(0) @ torch.stack(neighbours)

    sequence_states, tree_states = run_encoders(None)
    joint_states = torch.cat([sequence_states, tree_states], dim=1)
    for _ in range(round_count):
        messages = [[compute_message(side, word) for word in word_indices] for side in (0, 1)] if local else None
        sequence_states, tree_states = run_encoders(messages)
        next_states = torch.cat([sequence_states, tree_states], dim=1)
        if model.gate:
            gate = model.gate(torch.cat([joint_states, next_states], dim=1)).sigmoid()
        else:
            gate = 0 if local else 0.3  # Without messages, any gate gives the same result.
        joint_states = gate * joint_states + (1 - gate) * next_states
    return joint_states
