"""The segments of a batch of paragraphs as arrays, and the hashed features of the boundaries between them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import regex

CONTEXT_SIZE = 3  # The largest offset in a template.
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
_CHUNK_PATTERN = re.compile(r"\s*\S+")

type Template = list[tuple[str, int]]  # The attribute name and the segment offset of each term.


class FeatureSet(NamedTuple):
    """Everything but the weights that determines a segmenter's output.

    Attributes:
        tensor_prefix: Identifies the feature set in a weights file.
        bucket_bits: The base-2 logarithm of each classifier's weight count.
        atom_pattern: Matches a span that no token boundary divides, with the white space before it.
        attribute_names: A letter for each value that `encode_segment` returns.
        encode_segment: Returns a segment's attributes as packed uint32 values.
        context_attributes: By letter, functions that compute an attribute of the segments at some padded indices from
            their whole paragraph.
        templates: By classifier, the combinations of attributes that have weights.
    """

    tensor_prefix: str
    bucket_bits: int
    atom_pattern: regex.Pattern[str]
    attribute_names: str
    encode_segment: Callable[[str], bytes]
    context_attributes: Mapping[str, Callable[[SegmentTable, np.ndarray], np.ndarray]]
    templates: Mapping[str, list[Template]]


def parse_templates(*templates: str) -> list[Template]:
    """Parse templates such as "f0 s1": attribute f of the segment before a boundary, and s of the one after it."""
    return [[(term[0], int(term[1:])) for term in template.split()] for template in templates]


def iter_runs(is_last: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) indices of the consecutive runs that each end at a true value of `is_last`."""
    return pairwise([0, *(np.flatnonzero(is_last) + 1).tolist()])


def _look_up_ids(id_by_text: Mapping[str, int], texts: Sequence[str]) -> np.ndarray:
    return np.fromiter(map(id_by_text.__getitem__, texts), np.int64, len(texts))


class _Vocabulary:
    """The distinct segments of a batch, so that Python code runs once for each and not for each occurrence."""

    def __init__(self, feature_set: FeatureSet) -> None:
        self.feature_set = feature_set
        self.id_by_segment: defaultdict[str, int] = defaultdict(count().__next__)
        self.words: list[str] = []  # Without the leading white space.
        self.lengths = np.zeros((2, 0), np.int64)  # [with and without the white space, segments]
        self.attributes = np.zeros((len(feature_set.attribute_names), 0), np.uint32)  # [attributes, segments]

    def add_segments(self, segments: Sequence[str]) -> np.ndarray:
        """Return the id of each of `segments`."""
        segment_ids = _look_up_ids(self.id_by_segment, segments)
        new_segments = list(self.id_by_segment)[len(self.words) :]
        new_words = list(map(str.lstrip, new_segments))
        self.words += new_words
        lengths = np.array([list(map(len, new_segments)), list(map(len, new_words))], np.int64)
        self.lengths = np.hstack([self.lengths, lengths])
        attributes = np.frombuffer(b"".join(map(self.feature_set.encode_segment, new_segments)), np.uint32)
        self.attributes = np.hstack([self.attributes, attributes.reshape(-1, len(self.attributes)).T])
        return segment_ids


class SegmentTable:
    """The atoms or tokens of some paragraphs. Offsets refer to the concatenated paragraphs.

    `padded_ids` has `CONTEXT_SIZE` empty segments around each paragraph, which keep features from reaching into
    another. Every other array has a value for each real segment, and so for the candidate boundary after it.
    """

    def __init__(self, text: str, vocabulary: _Vocabulary, padded_ids: np.ndarray) -> None:
        self.text = text
        self.vocabulary = vocabulary
        self.padded_ids = padded_ids
        lengths = vocabulary.lengths[0][padded_ids]
        word_lengths = vocabulary.lengths[1][padded_ids]
        self.padded_indices = np.flatnonzero(lengths)
        self.segment_ids = padded_ids[self.padded_indices]
        self.paragraph_indices = (self.padded_indices - np.arange(len(self.padded_indices))) // CONTEXT_SIZE - 1
        self.ends = lengths.cumsum()[self.padded_indices]
        self.starts = self.ends - word_lengths[self.padded_indices]
        self.ends_paragraph = lengths[self.padded_indices + 1] == 0
        self.adjoins_next = (lengths == word_lengths)[self.padded_indices + 1] & ~self.ends_paragraph

    @classmethod
    def from_paragraphs(cls, paragraphs: Sequence[str], feature_set: FeatureSet) -> SegmentTable:
        """Return the atoms of `paragraphs`, each of which starts with white space and ends without.

        The atom pattern is slow, so it runs once on each distinct chunk of text between white space.
        """
        padding = [""] * CONTEXT_SIZE
        chunks = padding.copy()
        for paragraph in paragraphs:
            chunks += _CHUNK_PATTERN.findall(paragraph)
            chunks += padding
        id_by_chunk: defaultdict[str, int] = defaultdict(count().__next__)
        chunk_ids = _look_up_ids(id_by_chunk, chunks)

        vocabulary = _Vocabulary(feature_set)
        atom_ids = vocabulary.add_segments(["", *feature_set.atom_pattern.findall("".join(id_by_chunk))])
        chunk_ends = np.fromiter(map(len, id_by_chunk), np.int64).cumsum()
        stop_indices = vocabulary.lengths[0][atom_ids].cumsum().searchsorted(chunk_ends, "right")  # Into `atom_ids`.
        atom_counts = np.diff(stop_indices, prepend=0)[chunk_ids]
        shifts = np.repeat(stop_indices[chunk_ids] - atom_counts.cumsum(), atom_counts)
        return cls("".join(paragraphs), vocabulary, atom_ids[np.arange(len(shifts)) + shifts])

    def merge_segments(self, is_boundary: np.ndarray) -> SegmentTable:
        """Return the segments that remain when only the boundaries in the mask `is_boundary` do."""
        last_indices = np.flatnonzero(is_boundary)
        ends = np.concatenate([[0], self.ends[last_indices]])
        merged_indices = np.flatnonzero(np.diff(last_indices, prepend=-1) > 1)
        spans = zip(ends[merged_indices].tolist(), ends[merged_indices + 1].tolist(), strict=True)
        merged_ids = self.vocabulary.add_segments([self.text[start:end] for start, end in spans])
        padded_ids = self.padded_ids.copy()
        padded_ids[self.padded_indices[last_indices[merged_indices]]] = merged_ids
        return SegmentTable(self.text, self.vocabulary, np.delete(padded_ids, self.padded_indices[~is_boundary]))

    def get_words(self) -> list[str]:
        """Return each segment's text without its white space."""
        return np.array(self.vocabulary.words, object)[self.segment_ids].tolist()

    def find_words(self, predicate: Callable[[str], object]) -> np.ndarray:
        """Return the indices of the segments whose word satisfies `predicate`, which is called once for equal ones."""
        return np.flatnonzero(np.fromiter(map(bool, map(predicate, self.vocabulary.words)), bool)[self.segment_ids])

    def get_padded_attribute(self, name: str) -> np.ndarray:
        """Return the attribute with the letter `name` of every padded segment."""
        return self.vocabulary.attributes[self.vocabulary.feature_set.attribute_names.index(name)][self.padded_ids]

    def iter_feature_buckets(self, classifier: str, is_candidate: np.ndarray) -> Iterator[np.ndarray]:
        """Yield, for each template of `classifier`, its hash bucket at each boundary in the mask `is_candidate`."""
        feature_set = self.vocabulary.feature_set
        templates = feature_set.templates[classifier]
        indices = self.padded_indices[is_candidate]
        term_values = {}
        for name, offset in set().union(*templates):
            if name in feature_set.context_attributes:
                values = feature_set.context_attributes[name](self, indices + offset).astype(np.uint32)
            else:
                attribute = self.vocabulary.attributes[feature_set.attribute_names.index(name)]
                values = attribute[self.padded_ids[indices + offset]]
            term_values[name, offset] = values
        for template_index, terms in enumerate(templates):
            hashes = (term_values[terms[0]] ^ np.uint32(template_index)) * _HASH_MULTIPLIER
            for term in terms[1:]:
                hashes ^= hashes >> 15
                hashes ^= term_values[term]
                hashes *= _HASH_MULTIPLIER
            yield hashes >> (32 - feature_set.bucket_bits)
