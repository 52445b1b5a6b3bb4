"""Masked-LM steps on full sequences, against BertForMaskedLM under Hugging Face's Trainer."""

import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForMaskedLM

from benchmarks.training.timing import time_distsyn, time_stock_trainer
from distsyn.objectives.base import PretrainingDataset
from distsyn.objectives.masked_lm import BertConfig, MaskedBatch, MaskedLM
from distsyn.train.config import TrainConfig
from tests import synthetic

GPU_WARMUP_STEPS = 5  # They cover compilation.


def convert_to_stock_batch(batch: MaskedBatch) -> dict[str, Any]:
    """Return a batch of equal-length sequences as the inputs of a Hugging Face masked LM."""
    labels = torch.full_like(batch.token_ids, -100).index_copy(0, batch.masked_indices, batch.labels)
    sequence_count = len(batch.lengths)
    return {"input_ids": batch.token_ids.view(sequence_count, -1), "labels": labels.view(sequence_count, -1)}


def build_random_model(config: BertConfig) -> MaskedLM:
    with tempfile.TemporaryDirectory() as tokenizer_directory:
        synthetic.build_tokenizer().save_pretrained(tokenizer_directory)
        return config.build_model(Path(tokenizer_directory))


def compare_masked_lm(
    config: BertConfig, train_config: TrainConfig, step_count: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, float]]:
    """Yield each implementation's name and tokens per second. Only distsyn uses `train_config`'s optimizer."""
    model = build_random_model(config)
    warmup_step_count = GPU_WARMUP_STEPS if device.type == "cuda" else 1
    sequence_count = (warmup_step_count + step_count) * train_config.batch_size
    batches = np.arange(sequence_count).reshape(-1, train_config.batch_size).tolist()
    text_length = config.max_length - 2
    token_ids = np.random.default_rng(0).integers(10, synthetic.VOCABULARY_SIZE, sequence_count * text_length)
    dataset = PretrainingDataset(model, synthetic.build_sequence_dataset(token_ids, text_length))
    token_count = step_count * train_config.batch_size * config.max_length

    network_config = copy.deepcopy(model.transformer.network.config)
    stock_batches = [convert_to_stock_batch(dataset.build_batch(indices)) for indices in batches]
    for use_compile in (False, True) if device.type == "cuda" else (False,):
        network = AutoModelForMaskedLM.from_config(network_config, attn_implementation="sdpa")
        compile_options = {"torch_compile": True} if use_compile else {}
        seconds = time_stock_trainer(network, stock_batches, dtype, device, warmup_step_count, **compile_options)
        yield "Trainer, torch_compile" if use_compile else "Trainer", token_count / seconds
    train_options = train_config.model_dump(include={"optimizer", "precision"})
    yield "distsyn", token_count / time_distsyn(model, dataset, batches, warmup_step_count, **train_options)
