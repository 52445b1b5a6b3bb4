"""Embedders, which map each word to one vector."""

from distsyn.models.embedders.base import Embedder, EmbedderConfig, Lexicon
from distsyn.models.embedders.bilm import BiLMEmbedderConfig
from distsyn.models.embedders.hashed import HashedConfig
from distsyn.models.embedders.transformer import TransformerConfig
from distsyn.models.embedders.vectors import VectorsConfig

__all__ = [
    "BiLMEmbedderConfig",
    "Embedder",
    "EmbedderConfig",
    "HashedConfig",
    "Lexicon",
    "TransformerConfig",
    "VectorsConfig",
]
