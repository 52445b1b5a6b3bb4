"""Hash embeddings: a word's vector is the sum of the rows that its form, affixes and shape hash to."""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from distsyn.config.base import Fraction
from distsyn.data.word_features import compute_word_shape, hash_feature, normalize_word
from distsyn.models.embedders.base import Embedder, EmbedderConfig, Lexicon
from distsyn.sentence import Sentence

FORM_FEATURE_COUNT = 2  # Two words seldom collide in both rows.
PREFIX_LENGTHS = (1, 3)
SUFFIX_LENGTHS = (1, 2, 3, 4)
FEATURE_COUNT = FORM_FEATURE_COUNT + len(PREFIX_LENGTHS) + len(SUFFIX_LENGTHS) + 1  # The last is the word shape.
WORD_CACHE_SIZE = 100_000


class HashedConfig(EmbedderConfig):
    """Hash embeddings, which need no vocabulary."""

    kind: Literal["hashed"] = Field("hashed", description="Selects hash embeddings.")
    width: PositiveInt = Field(128, description="Embedding dimension.")
    form_rows: PositiveInt = Field(30_000, description="Number of hash buckets for word forms.")
    affix_rows: PositiveInt = Field(10_000, description="Number of hash buckets for prefixes, suffixes and shapes.")
    word_dropout: Fraction = Field(
        0.1, description="Probability that a training word's form buckets are replaced by random ones."
    )

    def fetch_pretrained_files(self, download: bool) -> None:
        return None

    def build_embedder(self, lexicon: Lexicon) -> HashedEmbedder:
        return HashedEmbedder(self)

    def restore_embedder(self, directory: Path) -> HashedEmbedder:
        return HashedEmbedder(self)


class HashedEmbedder(Embedder):
    """Sums `FEATURE_COUNT` rows of one table for each word. Stored models depend on every detail of the hashing."""

    def __init__(self, config: HashedConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding_dim = config.width
        self.mark_dim = config.width
        self.table = nn.EmbeddingBag(config.form_rows + config.affix_rows, config.width, mode="sum")
        nn.init.normal_(self.table.weight, std=0.02)
        self.norm = nn.LayerNorm(config.width)
        self._hash_word_cached = lru_cache(WORD_CACHE_SIZE)(self._hash_word)

    def _hash_word(self, word: str) -> bytes:
        """Return the word's row indices as packed int32, which concatenate faster than arrays."""
        form_rows = self.config.form_rows
        word = normalize_word(word)
        form = word.lower() if word.isalpha() else re.sub(r"\d", "0", word.lower())
        form_indices = [index % form_rows for index in divmod(hash_feature(form), form_rows)]
        affixes = [
            *(f"{form[:length]}<" for length in PREFIX_LENGTHS),
            *(f">{form[-length:]}" for length in SUFFIX_LENGTHS),
            compute_word_shape(word, 2),
        ]
        affix_indices = [form_rows + hash_feature(affix) % self.config.affix_rows for affix in affixes]
        return struct.pack(f"{FEATURE_COUNT}i", *form_indices, *affix_indices)

    def extract_features(self, sentences: Sequence[Sentence]) -> list[list[str]]:
        return [sentence.words for sentence in sentences]

    def collate_features(self, features: Sequence[list[str]]) -> tuple[Tensor, int]:
        packed_indices = b"".join(map(self._hash_word_cached, chain.from_iterable(features)))
        row_indices = np.frombuffer(packed_indices, np.int32).reshape(-1, FEATURE_COUNT)  # [W, FEATURE_COUNT]
        return torch.from_numpy(row_indices.astype(np.int64)), len(row_indices)

    def forward(self, inputs: Tensor, marks: Tensor | None) -> Tensor:
        if self.training:
            form_indices = inputs[:, :FORM_FEATURE_COUNT]
            is_dropped = torch.rand(len(inputs), 1, device=inputs.device) < self.config.word_dropout  # [W, 1]
            random_indices = torch.randint_like(form_indices, self.config.form_rows)
            form_indices = torch.where(is_dropped, random_indices, form_indices)
            inputs = torch.cat([form_indices, inputs[:, FORM_FEATURE_COUNT:]], 1)
        vectors = self.norm(self.table(inputs))  # [W, embedding_dim]
        return vectors if marks is None else vectors + marks

    def save_assets(self, directory: Path) -> None:
        """Write nothing: the config and the weights are the whole state."""
