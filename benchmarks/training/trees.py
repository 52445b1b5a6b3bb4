"""The Tree-LSTM and the communication model against stock builds, forward and backward, at the paper's sizes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from benchmarks.training.recurrent import measure_peer_seconds, measure_seconds
from distsyn.data.batch import PackedWords, compute_positions, move_to_device, pack_trees
from distsyn.data.datasets.conllu import read_entries
from distsyn.data.io.sources import read_sources
from distsyn.models.encoders import CommunicationConfig, DSEConfig, TreeLSTMConfig
from distsyn.models.layers.tree_lstm import build_traversal
from distsyn.train.precision import create_autocast_context
from tests.models import literal_equations

INPUT_SIZE = 300
HIDDEN_SIZE = 350
BATCH_SIZE = 32
GENERATED_SENTENCE_COUNT = 12_544  # As many as in EWT's training split.


def generate_trees(sentence_count: int) -> list[list[int]]:
    """Return the heads of random trees with about EWT's sentence lengths and depths."""
    generator = np.random.default_rng(0)
    trees = []
    for length in generator.lognormal(2.5, 0.85, sentence_count).clip(1, 150).astype(int):
        word_order = generator.permutation(length)
        heads = np.zeros(length, int)
        heads[word_order[1:]] = word_order[generator.integers(np.arange(1, length))] + 1
        trees.append(heads.tolist())
    return trees


class TreeBatch:
    """Trees with random word vectors, and the indices that the peers need. Building these is not timed."""

    def __init__(self, heads: Sequence[list[int]], device: torch.device) -> None:
        from treelstm import calculate_evaluation_orders

        self.heads = heads
        head_arrays = list(map(np.array, heads))
        self.words: PackedWords = move_to_device(pack_trees(head_arrays, list(map(np.zeros_like, head_arrays))), device)
        parents = self.words.host_heads - 1
        word_count = len(parents)
        self.vectors = torch.randn(word_count, INPUT_SIZE, device=device, requires_grad=True)
        edges = sorted((parent, child) for child, parent in enumerate(parents.tolist()) if parent >= 0)
        node_order, edge_order = calculate_evaluation_orders(edges, word_count)
        self.bottom_up_indices = [torch.tensor(indices, device=device) for indices in (node_order, edges, edge_order)]
        depths = build_traversal(parents, top_down=True).levels
        self.nodes_by_depth = [
            torch.tensor(np.flatnonzero(depths == depth), device=device) for depth in range(depths.max() + 1)
        ]
        adjacency = np.zeros((2, word_count, word_count), np.float32)  # Left dependents, then right dependents.
        for parent, child in edges:
            adjacency[int(child > parent), parent, child] = 1
        self.adjacency = torch.tensor(adjacency, device=device)
        self.has_previous = torch.tensor(compute_positions(self.words.lengths) > 0, device=device)

    def iterate_sentences(self) -> Iterator[tuple[list[Tensor], list[int]]]:
        """Yield each sentence's word vectors and heads."""
        return zip(map(list, self.vectors.split(self.words.lengths)), self.heads, strict=True)


class StockTreeLayer(nn.Module):
    """Bottom-up with pytorch-tree-lstm, which has no other direction; top-down with nn.LSTMCell, depth by depth."""

    def __init__(self, input_size: int) -> None:
        from treelstm import TreeLSTM

        super().__init__()
        self.bottom_up = TreeLSTM(input_size, HIDDEN_SIZE)
        for layer in self.bottom_up.children():
            # The library's states are fp32, so under autocast its products must be cast back.
            layer.register_forward_hook(lambda module, inputs, output: output.float())
        self.top_down = nn.LSTMCell(input_size, HIDDEN_SIZE)

    def forward(self, inputs: Tensor, batch: TreeBatch) -> Tensor:
        states = torch.zeros(len(inputs) + 1, HIDDEN_SIZE, device=inputs.device)  # Row 0 is ROOT.
        cells = torch.zeros_like(states)
        for nodes in batch.nodes_by_depth:
            heads = batch.words.heads[nodes]
            state, cell = self.top_down(inputs[nodes], (states[heads], cells[heads]))
            states = states.index_copy(0, nodes + 1, state.float())
            cells = cells.index_copy(0, nodes + 1, cell.float())
        return torch.cat([self.bottom_up(inputs, *batch.bottom_up_indices)[0], states[1:]], dim=1)


class StockCommunication(nn.Module):
    """The communication model from batched stock modules."""

    def __init__(self) -> None:
        super().__init__()
        state_size = 2 * HIDDEN_SIZE
        self.sequence = nn.LSTM(INPUT_SIZE + state_size, HIDDEN_SIZE, num_layers=2, bidirectional=True)
        self.tree = nn.ModuleList([StockTreeLayer(INPUT_SIZE + state_size), StockTreeLayer(state_size)])
        self.keys = nn.ModuleList(nn.Linear(state_size, HIDDEN_SIZE, bias=False) for _ in range(2))
        self.queries = nn.ModuleList(nn.Linear(state_size, HIDDEN_SIZE, bias=False) for _ in range(2))
        self.scores = nn.ModuleList(nn.Linear(HIDDEN_SIZE, 1, bias=False) for _ in range(2))
        self.gate = nn.Linear(4 * state_size, 2 * state_size)

    def run_encoders(self, batch: TreeBatch, messages: Sequence[Tensor]) -> list[Tensor]:
        sequence_inputs, tree_states = (torch.cat([batch.vectors, message], dim=1) for message in messages)
        packed_inputs = pack_sequence(list(sequence_inputs.split(batch.words.lengths)), enforce_sorted=False)
        packed_states = self.sequence(packed_inputs)[0]
        for layer in self.tree:
            tree_states = layer(tree_states, batch)
        return [torch.cat(unpack_sequence(packed_states)).float(), tree_states]

    def forward(self, batch: TreeBatch) -> Tensor:
        side_states = self.run_encoders(batch, [batch.vectors.new_zeros(len(batch.vectors), 2 * HIDDEN_SIZE)] * 2)
        joint_states = torch.cat(side_states, dim=1)
        heads = batch.words.heads
        dependent_counts = batch.adjacency.sum(2)
        masks = [batch.has_previous, batch.has_previous.roll(-1), *(dependent_counts > 0), heads > 0, heads >= 0]
        is_absent = ~torch.stack(masks, dim=1)[..., None]
        for _ in range(CommunicationConfig().round_count):
            sequence_states, tree_states = side_states
            shared_neighbours = [
                sequence_states.roll(1, 0),
                sequence_states.roll(-1, 0),
                *(batch.adjacency @ tree_states / dependent_counts.clamp(1)[..., None]),
                tree_states[heads - 1],
            ]
            messages = []
            for side in (0, 1):
                neighbours = torch.stack([*shared_neighbours, side_states[1 - side]], dim=1)
                queries = self.queries[side](side_states[side])[:, None]
                scores = self.scores[side]((self.keys[side](neighbours) + queries).tanh())
                messages.append((scores.masked_fill(is_absent, -torch.inf).softmax(1) * neighbours).sum(1))
            side_states = self.run_encoders(batch, messages)
            next_states = torch.cat(side_states, dim=1)
            gate = self.gate(torch.cat([joint_states, next_states], dim=1)).sigmoid()
            joint_states = gate * joint_states + (1 - gate) * next_states
        return joint_states


class TreeBenchmark:
    """Measures words per second on random batches of trees.

    Args:
        treebank_path: A CoNLL-U file, or None to generate trees.
        step_count: The number of timed batches, and of warmup batches before them.
        dtype: The autocast dtype.
        device: The device.
    """

    def __init__(self, treebank_path: Path | None, step_count: int, dtype: torch.dtype, device: torch.device) -> None:
        if treebank_path is None:
            trees = generate_trees(GENERATED_SENTENCE_COUNT)
        else:
            trees = [entry.sentence.heads for source in read_sources(treebank_path) for entry in read_entries(source)]
        batch_indices = np.random.default_rng(0).integers(len(trees), size=(2 * step_count, BATCH_SIZE))
        self.batches = [TreeBatch([trees[index] for index in indices], device) for indices in batch_indices]
        self.step_count = step_count
        self.dtype = dtype
        self.device = device
        self.treebank_word_count = sum(map(len, trees))

    def measure_throughput(
        self, run_model: Callable[[TreeBatch], Tensor], step_count: int, peer: bool = False
    ) -> float:
        """Return the words per second of `run_model`, forward and backward. A `peer` gets its fastest precision."""

        def run_step(dtype: torch.dtype, index: int) -> None:
            with create_autocast_context(dtype, self.device):
                output = run_model(self.batches[index])
            output.float().sum().backward()

        step_count = min(step_count, self.step_count)
        measure = measure_peer_seconds if peer else measure_seconds
        word_count = sum(len(batch.vectors) for batch in self.batches[step_count : 2 * step_count])
        return word_count / measure(run_step, self.dtype, self.device, step_count, step_count)

    def measure_node_by_node(self, layers: nn.Module) -> float:
        """Return the words per second of the literal equations, on one batch."""

        def run_model(batch: TreeBatch) -> Tensor:
            sentences = batch.iterate_sentences()
            return torch.cat([torch.stack(literal_equations.run_tree_layers(layers, *pair)) for pair in sentences])

        return self.measure_throughput(run_model, 1, peer=True)

    def compare_tree_lstm(self) -> Iterator[tuple[str, float]]:
        """Yield the words per second of one bidirectional layer."""
        layers = TreeLSTMConfig(layers=1).build(INPUT_SIZE, 1).layers.to(self.device)
        stock_layer = StockTreeLayer(INPUT_SIZE).to(self.device)

        def run_stock(batch: TreeBatch) -> Tensor:
            return stock_layer(batch.vectors, batch)

        def run_distsyn(batch: TreeBatch) -> Tensor:
            return layers.bind_inputs(batch.vectors, batch.words)(None)

        yield "node by node", self.measure_node_by_node(layers)
        yield "pytorch-tree-lstm", self.measure_throughput(run_stock, self.step_count, peer=True)
        yield "distsyn", self.measure_throughput(run_distsyn, self.step_count)

    def compare_communication(self) -> Iterator[tuple[str, float]]:
        """Yield the words per second of the communication model with T = 7, on a tenth of the batches."""
        model = CommunicationConfig(dropout=0).build(INPUT_SIZE, 1).to(self.device)
        stock_model = StockCommunication().to(self.device)
        step_count = max(1, self.step_count // 10)
        yield "batched stock modules", self.measure_throughput(stock_model, step_count, peer=True)
        yield "distsyn", self.measure_throughput(lambda batch: model(batch.vectors, batch.words).words, step_count)

    def estimate_epoch_seconds(self) -> Iterator[tuple[str, float]]:
        """Yield the seconds per epoch of the one-layer encoders in the DSE paper's table 4."""
        tree_lstm = TreeLSTMConfig(layers=1).build(INPUT_SIZE, 2).to(self.device)
        upper_tree_lstm = TreeLSTMConfig(layers=1).build(2 * HIDDEN_SIZE, 2).to(self.device)
        dse = DSEConfig(hidden_size=HIDDEN_SIZE).build(INPUT_SIZE, 2).to(self.device)
        models: dict[str, Callable[[TreeBatch], Tensor]] = {
            "Tree-LSTM, batched": lambda batch: tree_lstm(batch.vectors, batch.words).sentences,
            "Expansion-LSTM": lambda batch: dse(batch.vectors, batch.words).sentences,
            "the two, stacked": lambda batch: (
                upper_tree_lstm(dse(batch.vectors, batch.words).words, batch.words).sentences
            ),
        }
        yield "Tree-LSTM, node by node", self.treebank_word_count / self.measure_node_by_node(tree_lstm.layers)
        for name, run_model in models.items():
            yield name, self.treebank_word_count / self.measure_throughput(run_model, self.step_count)
