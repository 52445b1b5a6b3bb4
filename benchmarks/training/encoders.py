"""Each encoder's forward and backward pass, on the same number of words in short and in long sentences."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from distsyn.data.batch import PackedWords, move_to_device, pack_trees
from distsyn.models.encoders import Encoder, EncoderConfig
from distsyn.train.precision import create_autocast_context
from distsyn.train.throughput import measure_seconds

WORD_COUNT = 1200
EMBEDDING_DIM = 64
HIDDEN_SIZE = 70
SENTENCE_LENGTHS = (20, 200)


def run_step(encoder: Encoder, words: PackedWords, dtype: torch.dtype) -> None:
    device = words.heads.device
    with create_autocast_context(dtype, device):
        encoded = encoder(torch.randn(WORD_COUNT, EMBEDDING_DIM, device=device, requires_grad=True), words)
    encoded.sentences.float().sum().backward()


def measure_encoders(step_count: int, dtype: torch.dtype, device: torch.device) -> Iterator[str]:
    """Yield the lines of a table of words per second."""
    yield f"{'Encoders, words/s':<28}" + "".join(f"{length:>6} words" for length in SENTENCE_LENGTHS)
    for kind, config_class in EncoderConfig.get_registered_kinds().items():
        sizes = {"hidden_size": HIDDEN_SIZE} if "hidden_size" in config_class.model_fields else {}
        encoder = config_class.model_validate(sizes).build(EMBEDDING_DIM, 1).to(device)
        rates = []
        for length in SENTENCE_LENGTHS:
            heads = np.random.default_rng(0).integers(np.arange(length) + 1, size=(WORD_COUNT // length, length))
            words = move_to_device(pack_trees(list(heads), list(np.zeros_like(heads))), device)
            step = partial(run_step, encoder, words, dtype)
            rates.append(WORD_COUNT / min(measure_seconds(step, device) for _ in range(step_count)))
        yield f"  {kind:<26}" + "".join(f"{rate:>12,.0f}" for rate in rates)
