"""The DSE paper's bidirectional language model (biLM), with ELMo's architecture: a character CNN and projected LSTMs.

W is a batch's words, V its distinct words, C their bytes, and R the size of a word's state in one direction.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from distsyn.config.base import Config, Fraction
from distsyn.data.batch import compute_positions, concatenate_indices
from distsyn.models.layers.dropout import Dropout
from distsyn.models.layers.lstm import RaggedLSTM, run_opposite_directions

BOUNDARY = ""  # The token before, between and after sentences.
MAX_WORD_BYTES = 48
# UTF-8 never uses these three bytes.
BEGIN_BYTE = 0xFD
END_BYTE = 0xFE
PAD_BYTE = 0xFF


class BiLMShape(Config):
    """The biLM's architecture. The defaults are ELMo's."""

    character_size: PositiveInt = Field(16, description="Embedding dimension of the UTF-8 bytes.")
    filters: tuple[PositiveInt, ...] = Field(
        (32, 32, 64, 128, 256, 512, 1024),
        min_length=1,
        description="Number of character CNN filters of kernel size 1, 2, and so on.",
    )
    highways: NonNegativeInt = Field(2, description="Number of highway layers after the character CNN.")
    layers: PositiveInt = Field(2, description="Number of LSTM layers in each direction.")
    hidden_size: PositiveInt = Field(4096, description="LSTM hidden size.")
    width: PositiveInt = Field(512, description="LSTM projection size. It must be below hidden_size.")
    dropout: Fraction = Field(0.1, description="Dropout rate before each LSTM layer and before the softmax.")

    @model_validator(mode="after")
    def _validate_projection_size(self) -> Self:
        if self.width >= self.hidden_size:
            raise ValueError(f"shape.width ({self.width}) must be below shape.hidden_size ({self.hidden_size}).")
        return self


class LengthGroup(NamedTuple):
    """Consecutive distinct words of equal length."""

    word_count: int
    byte_count: int


class CharacterBatch(NamedTuple):
    """The bytes of a batch's distinct words, shortest word first."""

    ngrams: Tensor  # [C, largest kernel size]; the bytes from each position on, padded at the word's end
    length_groups: list[LengthGroup]
    word_indices: Tensor  # [W]; into the distinct words
    lengths: list[int]  # Of the packed sequences.


def encode_characters(
    distinct_words: Sequence[str], word_indices: np.ndarray, lengths: list[int], shape: BiLMShape
) -> CharacterBatch:
    """Build the biLM's input.

    Args:
        distinct_words: The batch's words, without repetitions.
        word_indices: [W] the index of each packed word in `distinct_words`.
        lengths: The length of each packed sequence.
        shape: The architecture.
    """
    prefix = bytes([BEGIN_BYTE])
    suffix = bytes([END_BYTE])
    encoded_words = [prefix + word.encode(errors="replace")[:MAX_WORD_BYTES] + suffix for word in distinct_words]
    order = np.argsort(list(map(len, encoded_words)), kind="stable")
    sorted_words = [encoded_words[index] for index in order]
    byte_counts = list(map(len, sorted_words))
    all_bytes = np.frombuffer(b"".join(sorted_words) + bytes([PAD_BYTE]), np.uint8)
    offsets = np.arange(len(shape.filters))
    remaining_counts = np.repeat(byte_counts, byte_counts) - compute_positions(byte_counts)  # [C]
    byte_indices = np.arange(len(remaining_counts))[:, None] + offsets
    ngrams = all_bytes[np.where(offsets < remaining_counts[:, None], byte_indices, -1)]
    length_groups = [LengthGroup(len(list(group)), byte_count) for byte_count, group in groupby(byte_counts)]
    sorted_indices = order.argsort()[word_indices]
    return CharacterBatch(concatenate_indices([ngrams]), length_groups, concatenate_indices([sorted_indices]), lengths)


class CharacterCNN(nn.Module):
    """Convolutions over bytes, max pooling, highway layers and a projection, with the sizes in `shape`."""

    def __init__(self, shape: BiLMShape) -> None:
        super().__init__()
        feature_count = sum(shape.filters)
        self.characters = nn.Embedding(256, shape.character_size)
        self.filters = nn.ModuleList(
            nn.Linear(kernel_size * shape.character_size, filter_count)
            for kernel_size, filter_count in enumerate(shape.filters, 1)
        )
        self.highways = nn.ModuleList(nn.Linear(feature_count, 2 * feature_count) for _ in range(shape.highways))
        self.project = nn.Linear(feature_count, shape.width)

    def forward(self, batch: CharacterBatch) -> Tensor:
        """Return the distinct words' vectors, [V, R]. Filters start at each byte of a word, and never in padding."""
        ngrams = self.characters(batch.ngrams).flatten(1)
        activations = torch.cat([layer(ngrams[:, : layer.in_features]) for layer in self.filters], dim=1)
        group_activations = activations.split([group.word_count * group.byte_count for group in batch.length_groups])
        groups = zip(group_activations, batch.length_groups, strict=True)
        features = torch.cat([rows.unflatten(0, group).max(1).values for rows, group in groups]).relu()
        for highway in self.highways:
            transformed, gate = highway(features).chunk(2, dim=1)
            # The offset of -1 makes a new layer mostly carry its input.
            features = features + (gate - 1).sigmoid() * (transformed.relu() - features)
        return self.project(features)


class BiLM(nn.Module):
    """A character CNN, and a stack of projected LSTMs for each direction, with the sizes in `shape`."""

    def __init__(self, shape: BiLMShape) -> None:
        super().__init__()
        self.words = CharacterCNN(shape)
        self.norm = nn.LayerNorm(shape.width)
        self.forwards = self._build_stack(shape)
        self.backwards = self._build_stack(shape)
        self.dropout = Dropout(shape.dropout)

    @staticmethod
    def _build_stack(shape: BiLMShape) -> nn.ModuleList:
        return nn.ModuleList(RaggedLSTM(shape.width, shape.hidden_size, shape.width) for _ in range(shape.layers))

    def forward(self, batch: CharacterBatch) -> list[list[Tensor]]:
        """Return the forward and backward states, [W, R] each, of the word vectors and then of each layer.

        Every sequence starts from zero states.
        """
        word_vectors = self.norm(self.words(batch).float()).index_select(0, batch.word_indices)
        layer_states = [[word_vectors, word_vectors]]
        dropout_masks = self._draw_dropout_masks(word_vectors) if self.training else None
        for layer_index, layers in enumerate(zip(self.forwards, self.backwards, strict=True)):
            inputs = layer_states[-1]
            if dropout_masks:
                inputs = [states * mask for states, mask in zip(inputs, dropout_masks[layer_index], strict=True)]
            outputs = run_opposite_directions(cast(list[RaggedLSTM], list(layers)), inputs, batch.lengths)
            if layer_index > 0:
                outputs = [output + residual for output, residual in zip(outputs, layer_states[-1], strict=True)]
            layer_states.append(outputs)
        return layer_states

    def _draw_dropout_masks(self, word_vectors: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's scaled masks for the two directions' inputs.

        Resuming a checkpoint exactly depends on the order of the draws: the forward stack first, then the backward
        stack from the last row to the first.
        """
        ones = torch.ones_like(word_vectors)
        forward_masks = [self.dropout(ones) for _ in self.forwards]
        backward_masks = [self.dropout(ones).flip(0) for _ in self.backwards]
        return list(zip(forward_masks, backward_masks, strict=True))
