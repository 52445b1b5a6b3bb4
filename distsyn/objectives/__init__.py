"""Pretraining objectives: the masked language model and the biLM."""

from distsyn.objectives.base import Objective
from distsyn.objectives.bilm import BiLMConfig
from distsyn.objectives.masked_lm import BertConfig

__all__ = ["BertConfig", "BiLMConfig", "Objective"]
