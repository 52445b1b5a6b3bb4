"""A pretrained biLM as an embedder: frozen, with a learned scalar mix of its layers. W is a batch's words."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from distsyn.config.base import OPERATIONAL, ResolvedPath
from distsyn.config.recipes import validate_values
from distsyn.data.batch import concatenate_indices
from distsyn.errors import UserError
from distsyn.models.bilm import BOUNDARY, BiLM, BiLMShape, CharacterBatch, encode_characters
from distsyn.models.embedders.base import Embedder, EmbedderConfig, Lexicon
from distsyn.models.weights import load_weights
from distsyn.sentence import Sentence
from distsyn.storage.fingerprints import fingerprint_files
from distsyn.storage.formats.model_directory import WEIGHTS_FILENAME
from distsyn.storage.formats.run_directory import find_model
from distsyn.storage.json_files import build_damaged_file_error, read_json, write_json

BILM_CONFIG_FILENAME = "bilm.json"


def read_bilm_shape(model_directory: Path) -> BiLMShape:
    """Read the architecture of the biLM in `model_directory`."""
    path = model_directory / BILM_CONFIG_FILENAME
    shape = validate_values(BiLMShape, read_json(path), path)
    if missing_fields := BiLMShape.model_fields.keys() - shape.model_fields_set:
        raise build_damaged_file_error(path, f"it lacks {', '.join(sorted(missing_fields))}")
    return shape


class BiLMEmbedderConfig(EmbedderConfig):
    """A frozen, pretrained biLM with a learned mix of its layers, as in ELMo."""

    kind: Literal["bilm"] = "bilm"
    # Operational, because a run's identity holds the model's fingerprint instead of its path.
    model: Annotated[ResolvedPath, OPERATIONAL] = Field(
        description="A run of a pretrain/bilm recipe, or its model directory."
    )

    def fetch_pretrained_files(self, download: bool) -> str:
        model_directory = find_model(self.model)
        paths = [model_directory / BILM_CONFIG_FILENAME, model_directory / WEIGHTS_FILENAME]
        for path in paths:
            if not path.is_file():
                raise UserError(
                    f"{self.model} is not a biLM: {path} is missing. "
                    "Set embedder.model to a run of a pretrain/bilm recipe, or restore the file from a copy."
                )
        return fingerprint_files(paths)

    def build_embedder(self, lexicon: Lexicon) -> BiLMEmbedder:
        model_directory = find_model(self.model)
        embedder = self.restore_embedder(model_directory)
        load_weights(embedder.bilm, model_directory, prefix="bilm.")
        return embedder

    def restore_embedder(self, directory: Path) -> BiLMEmbedder:
        return BiLMEmbedder(read_bilm_shape(directory))


class BiLMInputs(NamedTuple):
    characters: CharacterBatch  # Each sentence is between two boundary tokens.
    word_rows: Tensor  # [W]; the rows that are not boundary tokens


class BiLMEmbedder(Embedder):
    """The embedder of `BiLMEmbedderConfig`, for a biLM with the sizes in `shape`."""

    def __init__(self, shape: BiLMShape) -> None:
        super().__init__()
        self.shape = shape
        self.bilm = BiLM(shape).requires_grad_(False).eval()
        self.mix = nn.Parameter(torch.zeros(shape.layers + 1))
        self.scale = nn.Parameter(torch.ones(1))
        self.embedding_dim = 2 * shape.width
        self.mark_dim = self.embedding_dim

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.bilm.eval()
        return self

    def extract_features(self, sentences: Sequence[Sentence]) -> list[list[str]]:
        return [[BOUNDARY, *sentence.words, BOUNDARY] for sentence in sentences]

    def collate_features(self, features: Sequence[list[str]]) -> tuple[BiLMInputs, int]:
        index_by_word = {BOUNDARY: 0}
        word_indices = np.array(
            [index_by_word.setdefault(word, len(index_by_word)) for words in features for word in words]
        )
        characters = encode_characters(list(index_by_word), word_indices, list(map(len, features)), self.shape)
        word_rows = concatenate_indices([np.flatnonzero(word_indices)])
        return BiLMInputs(characters, word_rows), len(word_rows)

    def forward(self, inputs: BiLMInputs, marks: Tensor | None) -> Tensor:
        """Add `marks` to the output and not to the input, because a frozen model cannot learn to use them."""
        with torch.no_grad():
            layer_states = torch.stack([torch.cat(states, dim=1).float() for states in self.bilm(inputs.characters)])
            layer_states = nn.functional.layer_norm(
                layer_states.index_select(1, inputs.word_rows), [self.embedding_dim]
            )
        vectors = (self.scale * self.mix.softmax(0)[:, None, None] * layer_states).sum(0)
        return vectors if marks is None else vectors + marks

    def save_assets(self, directory: Path) -> None:
        write_json(directory / BILM_CONFIG_FILENAME, self.shape.model_dump())
