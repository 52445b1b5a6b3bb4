"""Subword tokenization for the masked LM, optionally with dependency trees, and word-to-subword alignment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distsyn.data.pretraining.encoding import build_token_dtype
from distsyn.data.pretraining.text_source import Texts, get_normalized_text
from distsyn.sentence import Sentence, Span

# The universal label sets of Universal Dependencies, so that any corpora can be mixed. Relation subtypes are dropped,
# and an unknown label maps to the last one.
RELATIONS = (
    *("root", "acl", "advcl", "advmod", "amod", "appos", "aux", "case", "cc", "ccomp", "clf", "compound", "conj"),
    *("cop", "csubj", "det", "discourse", "dislocated", "expl", "fixed", "flat", "goeswith", "iobj", "list", "mark"),
    *("nmod", "nsubj", "nummod", "obj", "obl", "orphan", "parataxis", "punct", "reparandum", "vocative", "xcomp"),
    "dep",
)
TAGS = (
    *("ADJ", "ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "NOUN", "NUM", "PART", "PRON", "PROPN", "PUNCT", "SCONJ"),
    *("SYM", "VERB", "X"),
)
# Set on each word's first token: the distance in tokens to its head's first token, its relation id, and its tag id
# plus 1. On other tokens all three are 0.
TREE_FIELDS = (("head", "<i2"), ("relation", "u1"), ("tag", "u1"))
_RELATION_IDS = {relation: index for index, relation in enumerate(RELATIONS)}
_TAG_IDS = {tag: index for index, tag in enumerate(TAGS)}


class SubwordEncoder:
    """The masked LM's `TextEncoder`.

    Args:
        tokenizer: A Transformers tokenizer with a `tokenizers` backend.
        with_trees: Whether token records have `TREE_FIELDS`.
    """

    def __init__(self, tokenizer: Any, with_trees: bool) -> None:
        self.backend = tokenizer.backend_tokenizer
        self.unknown_token_id = tokenizer.unk_token_id
        self.with_trees = with_trees
        self.dtype = build_token_dtype(len(tokenizer), *(TREE_FIELDS if with_trees else ()))
        self.separator = self._build_tokens([tokenizer.sep_token_id])

    def __call__(self, texts: Texts) -> list[np.ndarray]:
        strings = [" " + get_normalized_text(text) for text in texts]  # Byte-level BPE encodes the leading space.
        encode_batch = self.backend.encode_batch if self.with_trees else self.backend.encode_batch_fast
        return [
            self._build_tokens_with_tree(text, encoding)
            if self.with_trees and isinstance(text, Sentence)
            else self._build_tokens(encoding.ids)
            for text, encoding in zip(texts, encode_batch(strings, add_special_tokens=False), strict=True)
        ]

    def _build_tokens(self, token_ids: Sequence[int]) -> np.ndarray:
        tokens = np.zeros(len(token_ids), self.dtype)
        tokens["id"] = token_ids
        return tokens

    def _build_tokens_with_tree(self, sentence: Sentence, encoding: Any) -> np.ndarray:
        text, spans = sentence.reconstruct_text()
        shifted_spans = [(start + 1, end + 1) for start, end in spans]
        token_ids, word_offsets = align_words_to_subwords(" " + text, shifted_spans, encoding, self.unknown_token_id)
        tokens = self._build_tokens(token_ids)
        heads = np.array(sentence.heads)
        head_distances = np.where(heads > 0, word_offsets[heads - 1] - word_offsets, 0)
        tokens["head"][word_offsets] = head_distances.clip(-(2**15), 2**15 - 1)
        tokens["relation"][word_offsets] = [
            _RELATION_IDS.get(relation.split(":")[0], len(RELATIONS) - 1) for relation in sentence.relations
        ]
        tokens["tag"][word_offsets] = [1 + _TAG_IDS.get(tag, len(TAGS) - 1) for tag in sentence.upos]
        return tokens


def align_words_to_subwords(
    text: str, word_spans: Sequence[Span], encoding: Any, unknown_token_id: int
) -> tuple[list[int], np.ndarray]:
    """Return the token ids, and for each word the index of the first token that starts in it or else contains it.

    Args:
        text: The text that was encoded.
        word_spans: The words' character spans in `text`.
        encoding: A `tokenizers.Encoding` of `text`, without special tokens.
        unknown_token_id: Inserted for a word that the tokenizer drops, such as a zero-width space.
    """
    # Some tokenizers include the preceding space in the span of a word's first token.
    token_spans = [(start + (text[start : start + 1] == " "), end) for start, end in encoding.offsets]
    token_ids = encoding.ids
    word_offsets = []
    token_index = 0
    inserted_count = 0
    for start, end in word_spans:
        # Skip the tokens that start before the word, and a token that is only a space.
        while token_index < len(token_spans) and token_spans[token_index] <= (start, start):
            token_index += 1
        if token_index < len(token_spans) and token_spans[token_index][0] < end:
            word_offsets.append(token_index + inserted_count)
        elif token_index and token_spans[token_index - 1][1] > start:
            word_offsets.append(token_index - 1 + inserted_count)
        else:
            word_offsets.append(token_index + inserted_count)
            token_ids.insert(token_index + inserted_count, unknown_token_id)
            inserted_count += 1
    return token_ids, np.array(word_offsets)
