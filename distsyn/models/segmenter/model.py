"""Divides raw text into sentences and words, following a treebank's conventions.

A regular expression splits the text into atoms, which are smaller than tokens. One logistic regression decides at each
boundary between atoms whether a token ends there. A second decides between tokens whether a sentence ends.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from distsyn.errors import UserError
from distsyn.models.segmenter.features import CURRENT_FEATURES
from distsyn.models.segmenter.kinds import Kind, compute_kind_pairs, include_closing_marks
from distsyn.models.segmenter.layout import iter_layout_biases
from distsyn.models.segmenter.legacy_features import LEGACY_FEATURES
from distsyn.models.segmenter.multiwords import MultiwordRules
from distsyn.models.segmenter.normalization import tokenize_normalized
from distsyn.models.segmenter.table import FeatureSet, SegmentTable, iter_runs
from distsyn.sentence import Document, Sentence
from distsyn.storage.json_files import read_json, write_json

WEIGHTS_FILE = "segmenter.safetensors"
MULTIWORDS_FILE = "multiwords.json"
CANDIDATES_TENSOR = "sentence_candidates"


class Segmenter:
    """A sentence splitter and tokenizer.

    Args:
        weights: The weight of each hash bucket, for the classifiers `token` and `sentence`. With `CURRENT_FEATURES`,
            `CANDIDATES_TENSOR` also has a 1 for each pair of kinds between which a sentence may end.
        multiword_rules: How tokens expand into words.
        feature_set: The features that `weights` were trained on.
    """

    def __init__(
        self, weights: dict[str, np.ndarray], multiword_rules: MultiwordRules, feature_set: FeatureSet
    ) -> None:
        self.weights = {name: values.astype(np.float32) for name, values in weights.items()}
        self.multiword_rules = multiword_rules
        self.feature_set = feature_set
        self.expand_token = lru_cache(100_000)(multiword_rules.expand_token)

    @classmethod
    def from_directory(cls, directory: Path) -> Segmenter:
        """Load the segmenter of a model directory. A missing or damaged file is a `UserError`."""
        weights, feature_set = _load_weights(directory / WEIGHTS_FILE)
        return cls(weights, _load_multiword_rules(directory / MULTIWORDS_FILE), feature_set)

    def save_to_directory(self, directory: Path) -> None:
        prefix = self.feature_set.tensor_prefix
        tensors = {prefix + name: values.astype(np.float16) for name, values in self.weights.items()}
        save_file(tensors, directory / WEIGHTS_FILE)
        write_json(directory / MULTIWORDS_FILE, self.multiword_rules._asdict())

    def segment_paragraphs(self, paragraphs: Sequence[Document]) -> list[list[Sentence]]:
        """Return the sentences of each paragraph, without trees."""
        return tokenize_normalized(paragraphs, self._segment_normalized)

    def predict_token_ends(self, atoms: SegmentTable) -> np.ndarray:
        """Return a mask of the `atoms` that end a token."""
        return ~atoms.adjoins_next | (self._compute_logits("token", atoms, atoms.adjoins_next) > 0)

    def _predict_sentence_ends(self, tokens: SegmentTable, texts: Sequence[str]) -> np.ndarray:
        """Return a mask of the `tokens`, which are those of the paragraphs `texts`, that end a sentence."""
        if self.feature_set is LEGACY_FEATURES:
            return tokens.ends_paragraph | (self._compute_logits("sentence", tokens, ~tokens.ends_paragraph) > 0)
        biases = np.zeros(len(tokens.ends), np.float32)
        for text, offset in zip(texts, accumulate(map(len, texts), initial=0), strict=False):
            for start, end, logit in iter_layout_biases(text):
                start_index, stop_index = tokens.ends.searchsorted([offset + start, offset + end], "right")
                biases[start_index:stop_index] = logit
        is_candidate = (self.weights[CANDIDATES_TENSOR] > 0)[compute_kind_pairs(tokens)] | (biases > 0)
        logits = biases + self._compute_logits("sentence", tokens, is_candidate & ~tokens.ends_paragraph)
        return tokens.ends_paragraph | include_closing_marks(tokens, logits > 0)

    def _compute_logits(self, classifier: str, segments: SegmentTable, is_candidate: np.ndarray) -> np.ndarray:
        """Return a logit for each boundary, which is 0 outside the mask `is_candidate`."""
        weights = self.weights[classifier]
        logits = np.zeros(len(is_candidate), np.float32)
        logits[is_candidate] = sum(map(weights.take, segments.iter_feature_buckets(classifier, is_candidate)))
        return logits

    def _segment_normalized(self, paragraphs: Sequence[Document]) -> list[list[Sentence]]:
        nonblank_indices = [index for index, paragraph in enumerate(paragraphs) if paragraph.text.strip()]
        # With a leading space, the first word has the same features as any other.
        texts = [" " + paragraphs[index].text.rstrip() for index in nonblank_indices]
        atoms = SegmentTable.from_paragraphs(texts, self.feature_set)
        tokens = atoms.merge_segments(self.predict_token_ends(atoms))

        token_texts = tokens.get_words()
        document_offsets = np.array([paragraphs[index].offset for index in nonblank_indices], int)
        shifts = (document_offsets - np.cumsum([1, *map(len, texts)])[:-1])[tokens.paragraph_indices]
        starts = (tokens.starts + shifts).tolist()
        ends = (tokens.ends + shifts).tolist()
        multiword_indices = tokens.find_words(self.expand_token).tolist()

        paragraph_sentences: list[list[Sentence]] = [[] for _ in paragraphs]
        ends_sentence = self._predict_sentence_ends(tokens, texts)
        paragraph_indices = np.array(nonblank_indices, int)[tokens.paragraph_indices[ends_sentence]].tolist()
        for (start, stop), paragraph_index in zip(iter_runs(ends_sentence), paragraph_indices, strict=True):
            document_id = paragraphs[paragraph_index].id
            sentence = Sentence(token_texts[start:stop], starts[start:stop], ends[start:stop], doc_id=document_id)
            indices = multiword_indices[bisect_left(multiword_indices, start) : bisect_left(multiword_indices, stop)]
            if indices:
                sentence = self._expand_multiwords(sentence, [index - start for index in indices])
            paragraph_sentences[paragraph_index].append(sentence)
        return paragraph_sentences

    def _expand_multiwords(self, tokens: Sentence, multiword_indices: list[int]) -> Sentence:
        """Return the sentence in which the `tokens` at `multiword_indices` are replaced by their words."""
        sentence = Sentence([], [], [], doc_id=tokens.doc_id)
        for previous_index, index in pairwise([-1, *multiword_indices, len(tokens)]):
            sentence.words += tokens.words[previous_index + 1 : index]
            sentence.starts += tokens.starts[previous_index + 1 : index]
            sentence.ends += tokens.ends[previous_index + 1 : index]
            if index < len(tokens):
                token = tokens.words[index]
                sentence.add_token(token, tokens.starts[index], self.expand_token(token) or ())
        return sentence


def _get_expected_shapes(feature_set: FeatureSet) -> dict[str, tuple[int]]:
    sizes = dict.fromkeys(feature_set.templates, 2**feature_set.bucket_bits)
    if feature_set is not LEGACY_FEATURES:
        sizes[CANDIDATES_TENSOR] = len(Kind) ** 2
    return {feature_set.tensor_prefix + name: (size,) for name, size in sizes.items()}


def _load_weights(path: Path) -> tuple[dict[str, np.ndarray], FeatureSet]:
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise UserError(f"Cannot load {path}: {error}. Restore the file from a complete copy of the model.") from None
    shapes = {name: values.shape for name, values in tensors.items()}
    for feature_set in (CURRENT_FEATURES, LEGACY_FEATURES):
        if shapes == _get_expected_shapes(feature_set):
            weights = {name.removeprefix(feature_set.tensor_prefix): values for name, values in tensors.items()}
            return weights, feature_set
    raise UserError(
        f"{path} is not a segmenter: it must contain exactly the tensors {_get_expected_shapes(CURRENT_FEATURES)}. "
        "Restore the file from a complete copy of the model."
    )


def _load_multiword_rules(path: Path) -> MultiwordRules:
    try:
        return TypeAdapter(MultiwordRules).validate_python(read_json(path))
    except ValidationError:
        raise UserError(
            f"{path} is damaged: expected a list under 'clitics' and lists of words under 'exceptions'. Restore the "
            "file from a complete copy of the model."
        ) from None
