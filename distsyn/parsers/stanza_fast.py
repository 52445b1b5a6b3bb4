"""Speeds up a Stanza pipeline's tagger and parser by patching some methods of their modules.

In fp32, only rounding differs from stock. Every use of the internals of Stanza's models is in this file.
Shapes: N sentences, L words in the longest one (with ROOT), D hidden size, R relations.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from distsyn.data.batch import compute_offsets, compute_positions, concatenate_indices
from distsyn.models.heads.spanning_tree import compute_confidences, decode_spanning_trees
from distsyn.models.layers.int8_linear import Int8Linear
from distsyn.models.layers.int8_lstm import Int8EmbeddingLSTM, Int8LSTM
from distsyn.models.layers.lstm import index_packed_rows, run_lstm
from distsyn.train.precision import create_autocast_context

ROOT_WORD = "\n"  # Stanza's parser prepends this word to each sentence.
MIN_LOW_PRECISION_FEATURES = 256  # A smaller linear layer gains nothing from bf16 or int8.

type Method = Callable[..., Any]


class ScoredRelation(str):
    """A relation with its sentence's confidence. Stanza copies only heads and relations from decoder to document."""

    confidence: float

    def __new__(cls, relation: str, confidence: float) -> Self:
        instance = super().__new__(cls, relation)
        instance.confidence = confidence
        return instance


@contextmanager
def _patch_method(owner: object, name: str, method: Method) -> Generator[None]:
    getattr(owner, name)  # Raises if Stanza has renamed the method.
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name)


def patch_pipeline(pipeline: Any, dtype: torch.dtype) -> ExitStack:
    """Patch a `stanza.Pipeline`, with its large matrix products in `dtype`. Closing the result removes the patches."""
    models = [pipeline.processors[name].trainer.model for name in ("pos", "depparse")]
    device = next(models[0].parameters()).device
    is_int8 = dtype == torch.int8

    def wrap_in_autocast(method: Method) -> Method:
        def call_method(*arguments: Any) -> Any:
            with create_autocast_context(torch.float32 if is_int8 else dtype, device):
                result = method(*arguments)
            return result.float() if isinstance(result, Tensor) else result

        return call_method

    # A dictionary, because the tagger and the parser share their character language models.
    patches: dict[tuple[object, str], Method] = {}
    for name, module in (named_module for model in models for named_module in model.named_modules()):
        class_name = type(module).__name__
        if class_name == "CharacterLanguageModel":
            if (module, "build_char_representation") not in patches:
                patches[module, "build_char_representation"] = wrap_in_autocast(CharacterStateEncoder(module, is_int8))
        elif class_name == "PackedLSTM" and isinstance(module.lstm, nn.LSTM) and module.lstm.num_layers == 1:
            if name.startswith(("taggerlstm", "parserlstm")):
                run_layer = Int8LSTM(module.lstm).run_sequences if is_int8 else partial(run_lstm, module.lstm)
                patches[module, "forward"] = wrap_in_autocast(partial(_run_packed_lstm, run_layer))
        elif class_name == "Bilinear":
            patches[module, "forward"] = wrap_in_autocast(partial(_apply_bilinear, module))
        elif class_name == "PairwiseBilinear" and module.output_size > 1:  # Arc scores are too close for bf16.
            weight = module.weight.detach().permute(2, 1, 0).flatten(0, 1)  # [R * D, D]
            project = Int8Linear(weight) if is_int8 else partial(nn.functional.linear, weight=weight)
            patches[module, "forward"] = wrap_in_autocast(partial(_score_relations, module, project))
        elif class_name == "Linear" and module.in_features >= MIN_LOW_PRECISION_FEATURES and not name.endswith("_clf"):
            # In int8, the other linear layers would double the number of changed arcs, and save little time.
            is_quantized = is_int8 and name.startswith("parserlstm")
            apply_layer = Int8Linear(module.weight, module.bias) if is_quantized else module.forward
            patches[module, "forward"] = wrap_in_autocast(apply_layer)
        elif class_name == "GraphParser":
            patches[module, "decode_graph_predictions"] = _decode_trees
    with ExitStack() as stack:
        for (owner, method_name), method in patches.items():
            stack.enter_context(_patch_method(owner, method_name, method))
        return stack.pop_all()


class CharacterStateEncoder:
    """Computes a character language model's hidden state after each word, without its output layer.

    The backward model reads the parser's ROOT last, so the parser can reuse the pass that was made for the tagger.
    """

    def __init__(self, model: Any, is_int8: bool) -> None:
        self.model = model
        self.int8_lstm = Int8EmbeddingLSTM(model.char_emb, model.charlstm.lstm) if is_int8 else None
        self.backward_cache: dict[tuple[str, ...], Tensor] = {}  # The latest batch, by words with ROOT.

    def __call__(self, sentences: Sequence[Sequence[str]]) -> list[Tensor]:
        if self.model.is_forward_lm:
            return self._compute_states(sentences)
        keys = [tuple(words) if words[0] == ROOT_WORD else (ROOT_WORD, *words) for words in sentences]
        missing_keys = [key for key in dict.fromkeys(keys) if key not in self.backward_cache]
        if missing_keys:
            reversed_states = self._compute_states([[word[::-1] for word in reversed(key)] for key in missing_keys])
            self.backward_cache = {key: self.backward_cache[key] for key in keys if key in self.backward_cache}
            for key, states in zip(missing_keys, reversed_states, strict=True):
                self.backward_cache[key] = states.flip(0)
        return [self.backward_cache[key][-len(words) :] for key, words in zip(keys, sentences, strict=True)]

    def _compute_states(self, sentences: Sequence[Sequence[str]]) -> list[Tensor]:
        from stanza.models.common.char_model import CHARLM_END, CHARLM_START

        model = self.model
        device = model.char_emb.weight.device
        texts = [CHARLM_START + CHARLM_END.join(words) + CHARLM_END for words in sentences]
        text_lengths = [len(text) for text in texts]
        character_ids = torch.tensor(model.char_vocab().map("".join(texts)), device=device)
        initial_state = (model.charlstm_h_init, model.charlstm_c_init)
        indices = index_packed_rows(text_lengths)
        if self.int8_lstm:
            states = self.int8_lstm.run_sequences(character_ids, *indices, initial_state)
        else:
            states = run_lstm(model.charlstm.lstm, model.char_emb(character_ids), *indices, initial_state)
        word_ends = [np.cumsum([len(word) + 1 for word in words]) for words in sentences]
        text_offsets = compute_offsets(text_lengths)
        row_indices = concatenate_indices([ends + offset for ends, offset in zip(word_ends, text_offsets, strict=True)])
        word_states = states.index_select(0, row_indices.to(device)).float()  # [words, D]
        return list(word_states.split([len(words) for words in sentences]))


def _run_packed_lstm(
    run_layer: Method, inputs: PackedSequence, lengths: Any, initial_state: tuple[Tensor, Tensor]
) -> Any:
    """Replace `PackedLSTM.forward`. All sentences have the same initial state, and no caller uses the final one."""
    batch_sizes = inputs.batch_sizes.tolist()
    positions = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
    sequence_indices = compute_positions(batch_sizes)
    hidden_state, cell_state = initial_state
    states = run_layer(inputs.data, sequence_indices, positions, (hidden_state[:, :1], cell_state[:, :1]))
    return PackedSequence(states.float(), inputs.batch_sizes), initial_state


def _apply_bilinear(layer: nn.Bilinear, left: Tensor, right: Tensor) -> Tensor:
    """Replace `nn.Bilinear.forward`, which runs a matrix product for each output feature, with a single product."""
    projected = nn.functional.linear(left, layer.weight.mT.flatten(0, 1))
    projected = projected.unflatten(-1, (layer.out_features, -1))  # [..., output features, right features]
    return (projected.float() * right[..., None, :]).sum(-1) + layer.bias


def _score_relations(layer: Any, project: Method, dependents: Tensor, heads: Tensor) -> Tensor:
    """Replace `PairwiseBilinear.forward`, without copying the large intermediate product."""
    projected = project(dependents)  # [N, L, R * D]
    scores = projected.view(len(heads), -1, heads.shape[2]) @ heads.mT  # [N, L * R, L]
    return scores.unflatten(1, (-1, layer.output_size)).mT.float().contiguous() + layer.bias  # [N, L, L, R]


def _decode_trees(
    vocab: Any, batch_size: int, predictions: Any, lengths_with_root: list[int], resolve_head_constraints: bool
) -> list[Any]:
    """Replace Stanza's decoder, which searches for a spanning tree even where the greedy heads already form one."""
    from stanza.models.common.vocab import VOCAB_PREFIX_SIZE
    from stanza.models.depparse.head_constraints import resolve_head_constraint_violations

    arc_scores, relation_ids, relation_scores = predictions  # [N, L, L], [N, L, L], [N, L, L, R]; word 0 is ROOT
    lengths = [length - 1 for length in lengths_with_root]
    sentence_indices, word_indices = index_packed_rows(lengths)
    head_scores = arc_scores[sentence_indices, word_indices + 1, 1:]  # [words, L - 1]; a word's own column is ROOT
    head_scores[np.arange(len(head_scores)), word_indices] = arc_scores[sentence_indices, word_indices + 1, 0]
    head_scores[np.arange(head_scores.shape[1]) >= np.array(lengths)[sentence_indices, None]] = -np.inf
    packed_heads = decode_spanning_trees(head_scores, lengths)
    sentence_heads = np.split(packed_heads, np.cumsum(lengths[:-1], dtype=int))
    confidences = compute_confidences(torch.from_numpy(head_scores), packed_heads, lengths)

    trees = []
    for index, (heads, length) in enumerate(zip(sentence_heads, lengths_with_root, strict=True)):
        relations = relation_ids[index, range(1, length), heads]
        if resolve_head_constraints:
            heads_with_root, resolved_relations = resolve_head_constraint_violations(
                arc_scores[index, :length, :length],
                relation_scores[index, :length, :length],
                np.insert(heads, 0, 0),
                vocab,
            )
            heads = heads_with_root[1:]
            relations = np.add(resolved_relations, VOCAB_PREFIX_SIZE)
        scored_relations = [ScoredRelation(relation, confidences[index]) for relation in vocab.unmap(relations)]
        trees.append(list(zip(heads, scored_relations, strict=True)))
    return trees
