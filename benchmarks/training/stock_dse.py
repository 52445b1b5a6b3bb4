"""BERT + DSE(concat) for relations as it is usually written: stock modules on padded batches."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from transformers import AutoModel

from distsyn.data.batch import compute_offsets
from distsyn.tasks.base import Batch


class StockDSE(nn.Module):
    """Starts from a copy of the weights of `model`, a distsyn `TaskModel`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        network = model.embedder.transformer.network
        network_config = copy.deepcopy(network.config)
        self.bert = AutoModel.from_config(network_config, attn_implementation="sdpa", add_pooling_layer=False)
        self.bert.load_state_dict(network.state_dict())
        self.marks = copy.deepcopy(model.marks)
        self.root = copy.deepcopy(model.encoder.root)
        self.relations = copy.deepcopy(model.encoder.relations)
        self.lstm = copy.deepcopy(model.encoder.lstm.lstm)
        self.head = copy.deepcopy(model.head)
        self.dropout = nn.Dropout(model.encoder.dropout.p)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_marks: Tensor,
        word_offsets: Tensor,
        heads: Tensor,
        relations: Tensor,
        lengths: list[int],
        labels: Tensor,
    ) -> dict[str, Tensor]:
        embeddings = self.bert.get_input_embeddings()(input_ids) + self.marks(token_marks)
        token_states = self.bert(inputs_embeds=embeddings, attention_mask=attention_mask).last_hidden_state
        sentence_indices = torch.arange(len(token_states), device=token_states.device)[:, None]
        word_states = self.dropout(token_states[sentence_indices, word_offsets])
        states_with_root = torch.cat([self.root.expand(len(word_states), 1, -1), word_states], dim=1)
        triples = torch.cat([word_states, self.relations(relations), states_with_root[sentence_indices, heads]], dim=2)
        packed_triples = pack_padded_sequence(triples, torch.tensor(lengths), batch_first=True, enforce_sorted=False)
        _, (final_states, _) = self.lstm(packed_triples)
        logits = self.head(self.dropout(torch.cat([final_states[0], final_states[1]], dim=1)))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def convert_to_padded_batch(batch: Batch) -> dict[str, Any]:
    """Pad a packed batch to its longest sentence. Every sentence must be a single token sequence."""
    word_counts = batch.words.lengths
    token_offsets = compute_offsets(batch.inputs.lengths).tolist()
    token_counts = dict(zip(token_offsets, batch.inputs.lengths, strict=True))
    token_ids = []
    word_offsets = []
    for packed_offsets in batch.inputs.word_offsets.split(word_counts):
        start_index = int(packed_offsets[0]) - 1  # The sentence's start token.
        token_ids.append(batch.inputs.token_ids[start_index : start_index + token_counts[start_index]])
        word_offsets.append(packed_offsets - start_index)
    sentence_heads = zip(batch.words.heads.split(word_counts), compute_offsets(word_counts).tolist(), strict=True)
    heads = [(packed_heads - offset).clamp(min=0) for packed_heads, offset in sentence_heads]

    def pad_tensors(tensors: Any) -> Tensor:
        return pad_sequence(list(tensors), batch_first=True)

    input_ids = pad_tensors(token_ids)
    word_marks = pad_tensors(batch.marks.split(word_counts))
    return {
        "input_ids": input_ids,
        "attention_mask": pad_tensors(map(torch.ones_like, token_ids)),
        "token_marks": torch.zeros_like(input_ids).scatter_add(1, pad_tensors(word_offsets), word_marks),
        "word_offsets": pad_tensors(word_offsets),
        "heads": pad_tensors(heads),
        "relations": pad_tensors(batch.words.relations.split(word_counts)),
        "lengths": word_counts,
        "labels": batch.labels,
    }
