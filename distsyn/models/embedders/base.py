"""The embedder interface. Shapes: W is the number of words in a packed batch."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from distsyn.config.base import Component
from distsyn.data.normalization import normalize_sentence
from distsyn.sentence import Sentence


class Lexicon(NamedTuple):
    """The words of a task's data, from which a new embedder builds its vocabulary.

    Attributes:
        train_counts: The frequency of each word in the training split.
        held_out_words: The words of the dev and test splits. They may get pretrained vectors, but are not trained.
        placeholders: Words that must each be a single token.
        cache_directory: Where to cache the results of slow reads, or None for no caching.
    """

    train_counts: Counter[str]
    held_out_words: set[str]
    placeholders: Sequence[str] = ()
    cache_directory: Path | None = None


class Embedder(nn.Module, ABC):
    """Maps each word to one vector.

    Attributes:
        embedding_dim: The size of the output vectors.
        mark_dim: The size of the mark vectors that `forward` accepts.
    """

    embedding_dim: int
    mark_dim: int

    def prepare_features(self, sentences: Sequence[Sentence]) -> list[Any]:
        """Normalize `sentences` to NFC and extract their features. Callers use this, not `extract_features`."""
        return self.extract_features([normalize_sentence(sentence) for sentence in sentences])

    @abstractmethod
    def extract_features(self, sentences: Sequence[Sentence]) -> list[Any]:
        """Compute, once per sentence, what `collate_features` needs. The sentences are in NFC."""

    def pair_features(self, first: Any, second: Any) -> list[Any]:
        """Join two sentences' features into one input if the embedder supports sentence pairs, or else keep both."""
        return [first, second]

    @abstractmethod
    def collate_features(self, features: Sequence[Any]) -> tuple[Any, int]:
        """Return the `inputs` argument of `forward` for a batch, and its token count."""

    @abstractmethod
    def forward(self, inputs: Any, marks: Tensor | None) -> Tensor:
        """Return word vectors [W, embedding_dim]. `marks` [W, mark_dim] are added to the words' input vectors."""

    @abstractmethod
    def save_assets(self, directory: Path) -> None:
        """Write the files that `EmbedderConfig.restore_embedder` reads. The caller saves the weights."""


class EmbedderConfig(Component):
    """Selects an embedder by `kind`, and builds it."""

    @abstractmethod
    def fetch_pretrained_files(self, download: bool) -> str | None:
        """Ensure that any pretrained files are on disk, downloading them if `download`; return their fingerprint."""

    def fingerprint_tokenizer(self) -> str | None:
        """Fingerprint the tokenizer files, if there are any. Call `fetch_pretrained_files` first."""
        return None

    @abstractmethod
    def build_embedder(self, lexicon: Lexicon) -> Embedder:
        """Build the embedder with its initial weights, for the words in `lexicon`."""

    @abstractmethod
    def restore_embedder(self, directory: Path) -> Embedder:
        """Build the embedder that was saved in the model directory `directory`. The caller loads the weights."""
