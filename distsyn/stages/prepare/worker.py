"""The worker of `prepare`, which counts the words of chunks and tokenizes them."""

from collections import Counter
from functools import cached_property
from pathlib import Path

from distsyn.data.pretraining.encoding import TextEncoder, encode_chunk
from distsyn.data.pretraining.text_source import TextChunk
from distsyn.objectives import Objective
from distsyn.objectives.base import WordCounter


class PrepareWorker:
    """Loads the tokenizers of `objective` on first use. Like every worker, it is given a `device`, which it ignores."""

    def __init__(self, objective: Objective, device: str = "cpu") -> None:
        self.objective = objective
        self._encoders: dict[Path, TextEncoder] = {}

    @cached_property
    def _word_counter(self) -> WordCounter:
        return self.objective.build_word_counter()

    def count_words(self, chunk: TextChunk) -> Counter[str]:
        """Return the counts of `chunk` from which the objective trains its vocabulary."""
        return self._word_counter(chunk.load_texts().texts)

    def load_encoder(self, vocabulary_directory: Path) -> TextEncoder:
        if vocabulary_directory not in self._encoders:
            self._encoders[vocabulary_directory] = self.objective.build_text_encoder(vocabulary_directory)
        return self._encoders[vocabulary_directory]

    def write_part(self, chunk: TextChunk, vocabulary_directory: Path, part_path: Path) -> None:
        """Tokenize `chunk`, and write it to `part_path`."""
        encode_chunk(self.load_encoder(vocabulary_directory), chunk, part_path)
