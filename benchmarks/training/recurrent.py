"""The ragged BiLSTM against nn.LSTM on packed input, and the biLM against an ELMo built from PyTorch's modules."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence

from benchmarks.training.timing import LR, time_distsyn
from distsyn.config.recipes import load_config
from distsyn.data.pretraining.sequences import SequenceDataset
from distsyn.models.bilm import BEGIN_BYTE, BOUNDARY, END_BYTE, MAX_WORD_BYTES, PAD_BYTE, BiLMShape
from distsyn.models.heads.softmax import CUTOFFS
from distsyn.models.layers.lstm import RaggedBiLSTM
from distsyn.objectives.base import PretrainingDataset
from distsyn.objectives.bilm import UNKNOWN, BidirectionalLM, BiLMConfig
from distsyn.stages import pretrain
from distsyn.stages.prepare import PretrainConfig, prepare_data
from distsyn.train.precision import create_autocast_context
from distsyn.train.throughput import read_synchronized_clock
from tests.synthetic import build_sequence_dataset

type Step = Callable[[torch.dtype, int], None]  # Takes the autocast dtype and the batch index.


def measure_seconds(
    run_step: Step, dtype: torch.dtype, device: torch.device, warmup_count: int, step_count: int
) -> float:
    """Return the wall time of the `step_count` steps that follow `warmup_count` others."""
    for index in range(warmup_count):
        run_step(dtype, index)
    start_time = read_synchronized_clock(device)
    for index in range(warmup_count, warmup_count + step_count):
        run_step(dtype, index)
    return read_synchronized_clock(device) - start_time


def measure_peer_seconds(
    run_step: Step, dtype: torch.dtype, device: torch.device, warmup_count: int, step_count: int
) -> float:
    """Like `measure_seconds`, in the fastest of `dtype` and fp32. A GPU also tries fp16, and runs fp32 as TF32."""
    dtypes = {dtype, torch.float32}
    previous_precision = torch.get_float32_matmul_precision()
    if device.type == "cuda":
        dtypes.add(torch.float16)
        torch.set_float32_matmul_precision("high")
    try:
        return min(measure_seconds(run_step, peer_dtype, device, warmup_count, step_count) for peer_dtype in dtypes)
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def compare_lstm(
    sizes: tuple[int, int], step_count: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, float]]:
    """Yield words per second, forward and backward, on batches of 32 sentences with EWT's length distribution.

    Args:
        sizes: The input size and the hidden size.
        step_count: The number of timed batches, and of warmup batches before them.
        dtype: The autocast dtype.
        device: The device.
    """
    lengths = np.random.default_rng(0).lognormal(2.5, 0.85, (2 * step_count, 32)).clip(1, 150).astype(int).tolist()
    batches = [
        torch.randn(sum(batch_lengths), sizes[0], device=device, requires_grad=True) for batch_lengths in lengths
    ]
    layer = RaggedBiLSTM(*sizes).to(device)
    word_count = sum(map(sum, lengths[step_count:]))

    def run_distsyn_step(step_dtype: torch.dtype, index: int) -> None:
        with create_autocast_context(step_dtype, device):
            states = layer(batches[index], lengths[index])
        states.sum().backward()

    def run_stock_step(step_dtype: torch.dtype, index: int) -> None:
        with create_autocast_context(step_dtype, device):
            packed = pack_sequence(list(batches[index].split(lengths[index])), enforce_sorted=False)
            states = layer.lstm(packed)[0].data
        states.sum().backward()

    yield "nn.LSTM, packed", word_count / measure_peer_seconds(run_stock_step, dtype, device, step_count, step_count)
    yield "distsyn", word_count / measure_seconds(run_distsyn_step, dtype, device, step_count, step_count)


class StockELMo(nn.Module):
    """Pads every word of the batch to 50 bytes, as ELMo's code does. The softmax has distsyn's clusters."""

    def __init__(self, shape: BiLMShape, vocab_size: int) -> None:
        super().__init__()
        feature_count = sum(shape.filters)
        self.characters = nn.Embedding(256, shape.character_size)
        self.filters = nn.ModuleList(
            nn.Conv1d(shape.character_size, filter_count, kernel_size)
            for kernel_size, filter_count in enumerate(shape.filters, 1)
        )
        self.highways = nn.ModuleList(nn.Linear(feature_count, 2 * feature_count) for _ in range(shape.highways))
        self.project = nn.Linear(feature_count, shape.width)
        self.lstms = nn.ModuleList(
            nn.LSTM(shape.width, shape.hidden_size, proj_size=shape.width) for _ in range(2 * shape.layers)
        )
        self.dropout = nn.Dropout(shape.dropout)
        cutoffs = [cutoff for cutoff in CUTOFFS if cutoff < vocab_size] or [vocab_size - 1]
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(shape.width, vocab_size, cutoffs, div_value=2)

    def forward(self, characters: Tensor, labels: Tensor) -> Tensor:
        """From bytes [steps, sequences, 50] and labels [steps, sequences] to the mean loss."""
        embedded = self.characters(characters.flatten(0, 1)).mT
        features = torch.cat([layer(embedded).max(2).values for layer in self.filters], dim=1).relu()
        for highway in self.highways:
            transformed, gate = highway(features).chunk(2, dim=1)
            features = features + gate.sigmoid() * (transformed.relu() - features)
        word_vectors = self.project(features).unflatten(0, labels.shape)
        contexts = []
        for direction, states in enumerate([word_vectors, word_vectors.flip(0)]):
            for layer_index, lstm in enumerate(self.lstms[direction::2]):
                output = lstm(self.dropout(states))[0]
                states = states + output if layer_index > 0 else output
            contexts.append(self.dropout(states[:-2]))
        targets = torch.cat([labels[1:-1], labels.flip(0)[1:-1]]).flatten()
        # Under autocast, the module needs its input in the dtype that log_softmax returns.
        rows = torch.cat(contexts).flatten(0, 1)
        return self.softmax(rows.to(rows.new_zeros(1).log_softmax(0).dtype), targets).loss


def generate_corpus(config: BiLMConfig) -> tuple[BidirectionalLM, SequenceDataset]:
    """Build a model and a million random words.

    Frequencies follow Zipf's law with exponent 1 up to rank 5,000 and 1.8 beyond it, and rarer words are longer.
    """
    generator = np.random.default_rng(0)
    ranks = np.arange(1, config.vocab_size + 1)
    frequencies = 1 / ranks / np.maximum(ranks / 5000, 1) ** 0.8
    word_lengths = 1 + generator.poisson(1 + 0.4 * np.log2(ranks[2:]))
    letters = generator.integers(ord("a"), ord("z") + 1, word_lengths.sum(), np.uint8).tobytes().decode()
    spans = zip(word_lengths.cumsum().tolist(), word_lengths.tolist(), strict=True)
    words = [BOUNDARY, UNKNOWN, *(letters[end - length : end] for end, length in spans)]
    word_ids = generator.choice(len(words), 1_000_000, p=frequencies / frequencies.sum())
    sequences = build_sequence_dataset(word_ids, config.max_length - 2, config.overlap)
    return BidirectionalLM(config, words, [1] * len(words)), sequences


def load_corpus(recipe: str, text_path: Path | None) -> tuple[BidirectionalLM, SequenceDataset]:
    """Build the model of `recipe` and its training sequences, from `text_path` or else from generated words."""
    with tempfile.TemporaryDirectory() as cache_directory:
        overrides = [f"data.train={text_path or cache_directory}", f"cache={cache_directory}"]
        config = load_config(PretrainConfig, recipe, overrides)
        assert isinstance(config.model, BiLMConfig)
        if text_path is None:
            return generate_corpus(config.model)
        prepared = prepare_data(config, download=False)
        sequences = pretrain.build_sequence_datasets(config, prepared)[0]
        return config.model.build_model(prepared.vocabulary_directory), sequences


def build_stock_step(model: BidirectionalLM, word_id_batches: list[np.ndarray], device: torch.device) -> Step:
    """Return a training step of a `StockELMo` like `model`. The batches are collated in advance, in its favour."""

    def encode_word(word_id: int) -> bytes:
        word_bytes = bytes([BEGIN_BYTE, *model.words[word_id].encode()[:MAX_WORD_BYTES], END_BYTE])
        return word_bytes.ljust(MAX_WORD_BYTES + 2, bytes([PAD_BYTE]))

    def encode_batch(word_ids: np.ndarray) -> Tensor:
        batch_bytes = bytearray().join(map(encode_word, word_ids.ravel().tolist()))
        return torch.frombuffer(batch_bytes, dtype=torch.uint8).view(*word_ids.shape, -1).to(device, torch.int64)

    inputs = list(map(encode_batch, word_id_batches))
    labels = [torch.from_numpy(model.convert_to_labels(word_ids)).to(device) for word_ids in word_id_batches]
    with device:
        stock_model = StockELMo(model.config.shape, model.vocab_size)
    optimizer = torch.optim.AdamW(stock_model.parameters(), LR, fused=True)

    def run_step(dtype: torch.dtype, index: int) -> None:
        with create_autocast_context(dtype, device):
            loss = stock_model(inputs[index], labels[index])
        loss.backward()
        nn.utils.clip_grad_norm_(stock_model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def compare_bilm(
    recipe: str, text_path: Path | None, step_count: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, float]]:
    """Yield predicted words per second in training, including the optimizer.

    Args:
        recipe: A biLM pretraining recipe.
        text_path: A corpus, or None to generate words over the recipe's whole vocabulary.
        step_count: The number of timed steps.
        dtype: The autocast dtype.
        device: The device.
    """
    model, sequences = load_corpus(recipe, text_path)
    batch_size = 128 if device.type == "cuda" else 2048 // sequences.sequence_length
    batches = np.random.default_rng(0).integers(len(sequences) - 1, size=(step_count + 1, batch_size)).tolist()
    word_count = step_count * batch_size * sequences.sequence_length
    word_id_batches = [
        np.stack([sequences.read_sequence(index)["id"] for index in batch], axis=1).astype(int) for batch in batches
    ]
    run_stock_step = build_stock_step(model, word_id_batches, device)
    yield "plain PyTorch", word_count / measure_peer_seconds(run_stock_step, dtype, device, 1, step_count)
    yield "distsyn", word_count / time_distsyn(model, PretrainingDataset(model, sequences), batches)
