"""Trains a segmenter on paragraphs with gold tokens and sentences."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import regex

from distsyn.models.segmenter.features import CURRENT_FEATURES
from distsyn.models.segmenter.kinds import Kind, classify_word, compute_kind_pairs
from distsyn.models.segmenter.model import CANDIDATES_TENSOR, Segmenter
from distsyn.models.segmenter.multiwords import MultiwordRules
from distsyn.models.segmenter.table import SegmentTable
from distsyn.sentence import Sentence, Span

MAX_TRAINING_WORDS = 500_000
MAX_PARAGRAPH_SENTENCES = 50  # A treebank that marks no paragraphs would otherwise have one.
L2_PENALTIES = {"token": 0.3, "sentence": 0.7}
# The sentence classifier skips a pair of kinds that is this frequent and so rarely has a sentence boundary.
MIN_SKIPPED_PAIR_COUNT = 500
MAX_SKIPPED_BOUNDARY_RATE = 0.0005
SPACED_JOIN_INTERVAL = 4  # One in this many Chinese or Japanese sentences follows a space, as some writers type them.
QUOTED_BOUNDARY_INTERVAL = 5
QUOTED_CONTEXT_CHARS = 50

_HAN_OR_KANA = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


class TokenLabels(Enum):
    """Which token boundaries of a paragraph are trained on. A corpus may have other conventions than the treebank."""

    ALL = auto()
    AT_PERIODS = auto()
    NONE = auto()


class GoldParagraph(NamedTuple):
    """A paragraph's text, with a leading space, and its segmentation.

    Attributes:
        text: The sentences, with single spaces.
        words: The syntactic words.
        word_ends: The end offset of each word.
        token_ends: The end offset of each surface token.
        sentence_ends: The end offset of each sentence.
        weight: The weight of each boundary in the loss.
        token_labels: Which token boundaries are trained on.
        labelled_span: If set, only the boundaries in this span, inclusive, are trained on.
    """

    text: str
    words: list[str]
    word_ends: list[int]
    token_ends: list[int]
    sentence_ends: list[int]
    weight: float = 1.0
    token_labels: TokenLabels = TokenLabels.ALL
    labelled_span: Span | None = None


def build_paragraph(sentences: Sequence[Sentence], separators: Sequence[str] | None = None) -> GoldParagraph:
    """Join `sentences`, with one of `separators` before each but the first. By default they are spaces."""
    paragraph = GoldParagraph("", [], [], [], [])
    text = ""
    for sentence, separator in zip(sentences, [" ", *(separators or " " * (len(sentences) - 1))], strict=True):
        sentence_text, spans = sentence.reconstruct_text()
        text += separator
        paragraph.words.extend(sentence.words)
        for (_, end), document_end in zip(spans, sentence.ends, strict=True):
            paragraph.word_ends.append(len(text) + end)
            if not any(token.start < document_end < token.end for token in sentence.multiwords):
                paragraph.token_ends.append(len(text) + end)
        text += sentence_text
        paragraph.sentence_ends.append(len(text))
    return paragraph._replace(text=text)


def reconstruct_paragraphs(sentences: Iterable[Sentence]) -> Iterator[GoldParagraph]:
    """Sentences of one document that are at most one character apart belong to the same paragraph."""
    group: list[Sentence] = []
    separators: list[str] = []
    for index, sentence in enumerate(sentences):
        if group:
            previous = group[-1]
            gap = sentence.starts[0] - previous.ends[-1]
            if sentence.doc_id == previous.doc_id and gap in (0, 1) and len(group) < MAX_PARAGRAPH_SENTENCES:
                is_joined = gap == 0 or (index % SPACED_JOIN_INTERVAL > 0 and _is_unspaced(previous))
                separators.append("" if is_joined else " ")
            else:
                yield build_paragraph(group, separators)
                group = []
                separators = []
        group.append(sentence)
    if group:
        yield build_paragraph(group, separators)


def _is_unspaced(sentence: Sentence) -> bool:
    """Return whether `sentence` is Chinese or Japanese, which have no space between sentences. Korean and Thai do."""
    text = sentence.reconstruct_text().text
    return _HAN_OR_KANA.search(text) is not None and 4 * text.count(" ") < len(sentence)


def train_on_treebank(sentences: Iterable[Sentence]) -> Segmenter:
    """Train a segmenter on about the first `MAX_TRAINING_WORDS` words of `sentences`."""
    paragraphs = []
    word_count = 0
    for paragraph in reconstruct_paragraphs(sentences):
        paragraphs += [paragraph, *_iter_quoted_boundaries(paragraph)]
        word_count += len(paragraph.words)
        if word_count > MAX_TRAINING_WORDS:
            break
    return train_segmenter(paragraphs)


def _iter_quoted_boundaries(paragraph: GoldParagraph) -> Iterator[GoldParagraph]:
    """Yield some of the sentence boundaries with a closing quote inserted, which a small treebank hardly has."""
    text = paragraph.text
    for end, next_end in list(pairwise(paragraph.sentence_ends))[::QUOTED_BOUNDARY_INTERVAL]:
        if classify_word(text[end - 1]) is Kind.TERMINATOR:
            left = " " + text[max(0, end - QUOTED_CONTEXT_CHARS) : end].lstrip() + "\u201d"
            span = (len(left) - 1, len(left))
            yield GoldParagraph(left + text[end:next_end], [], [], [*span], [len(left)], 1, TokenLabels.NONE, span)


def train_segmenter(paragraphs: Sequence[GoldParagraph]) -> Segmenter:
    """Train both classifiers and the multiword rules."""
    atoms = SegmentTable.from_paragraphs([paragraph.text for paragraph in paragraphs], CURRENT_FEATURES)
    gold = _GoldOffsets(paragraphs)
    ends_gold_token = np.isin(atoms.ends, gold.concatenate_offsets("token_ends")) | ~atoms.adjoins_next
    has_token_label = gold.find_token_labels(atoms)
    token_loss_weights = gold.compute_loss_weights(atoms) * (atoms.adjoins_next & has_token_label)
    weights = {"token": _fit_classifier("token", atoms, ends_gold_token, token_loss_weights)}

    # Where a corpus has other conventions, the sentence classifier sees the tokens that it will see in use.
    predicted_ends = Segmenter(weights, MultiwordRules([], {}), CURRENT_FEATURES).predict_token_ends(atoms)
    sentence_ends = gold.concatenate_offsets("sentence_ends")
    ends_token = np.where(has_token_label, ends_gold_token, predicted_ends) | np.isin(atoms.ends, sentence_ends)
    tokens = atoms.merge_segments(ends_token)
    ends_sentence = np.isin(tokens.ends, sentence_ends)
    loss_weights = gold.compute_loss_weights(tokens) * ~tokens.ends_paragraph
    kind_pairs = compute_kind_pairs(tokens)
    weights[CANDIDATES_TENSOR] = _select_candidate_pairs(kind_pairs, ends_sentence, loss_weights)
    is_candidate = weights[CANDIDATES_TENSOR][kind_pairs]
    weights["sentence"] = _fit_classifier("sentence", tokens, ends_sentence, loss_weights * is_candidate)
    return Segmenter(weights, MultiwordRules.from_tokens(gold.iter_expansions(tokens)), CURRENT_FEATURES)


class _GoldOffsets:
    """The annotations of `paragraphs`, by offset in their concatenation."""

    def __init__(self, paragraphs: Sequence[GoldParagraph]) -> None:
        self.paragraphs = paragraphs
        self.offsets = list(accumulate((len(paragraph.text) for paragraph in paragraphs), initial=0))[:-1]

    def concatenate_offsets(self, field_name: str) -> np.ndarray:
        pairs = zip(self.paragraphs, self.offsets, strict=True)
        return np.concatenate([np.add(getattr(paragraph, field_name), offset) for paragraph, offset in pairs])

    def compute_loss_weights(self, segments: SegmentTable) -> np.ndarray:
        """Return the weight of each boundary: its paragraph's, or 0 outside the labelled span."""
        spans = np.array([paragraph.labelled_span or (0, len(paragraph.text)) for paragraph in self.paragraphs])
        starts, ends = (spans.T + self.offsets)[:, segments.paragraph_indices]
        paragraph_weights = np.array([paragraph.weight for paragraph in self.paragraphs])
        return paragraph_weights[segments.paragraph_indices] * ((starts <= segments.ends) & (segments.ends <= ends))

    def find_token_labels(self, atoms: SegmentTable) -> np.ndarray:
        """Return a mask of the boundaries whose gold tokenization counts."""
        scopes = np.array([paragraph.token_labels.value for paragraph in self.paragraphs])[atoms.paragraph_indices]
        is_at_period = (np.array(np.divmod(compute_kind_pairs(atoms), len(Kind))) == Kind.PERIOD).any(axis=0)
        return (scopes == TokenLabels.ALL.value) | ((scopes == TokenLabels.AT_PERIODS.value) & is_at_period)

    def iter_expansions(self, tokens: SegmentTable) -> Iterator[tuple[str, list[str]]]:
        """Yield each of `tokens` with its words, in the paragraphs that are labelled throughout."""
        token_texts = tokens.get_words()
        for paragraph, offset in zip(self.paragraphs, self.offsets, strict=True):
            if paragraph.token_labels is TokenLabels.ALL and not paragraph.labelled_span:
                words_by_token: dict[int, list[str]] = {}
                token_indices = np.searchsorted(tokens.ends, np.add(paragraph.word_ends, offset)).tolist()
                for word, token_index in zip(paragraph.words, token_indices, strict=True):
                    words_by_token.setdefault(token_index, []).append(word)
                yield from ((token_texts[index], words) for index, words in words_by_token.items())


def _select_candidate_pairs(kind_pairs: np.ndarray, ends_sentence: np.ndarray, loss_weights: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs of kinds at which the sentence classifier runs. It skips most of the text."""
    pair_counts = np.bincount(kind_pairs, loss_weights, len(Kind) ** 2)
    boundary_counts = np.bincount(kind_pairs, loss_weights * ends_sentence, len(Kind) ** 2)
    return (pair_counts < MIN_SKIPPED_PAIR_COUNT) | (boundary_counts > MAX_SKIPPED_BOUNDARY_RATE * pair_counts)


def _fit_classifier(
    classifier_name: str, segments: SegmentTable, is_boundary: np.ndarray, loss_weights: np.ndarray
) -> np.ndarray:
    """Return a weight for each hash bucket, with the intercept divided among the templates."""
    from scipy.sparse import csr_array
    from sklearn.linear_model import LogisticRegression

    bucket_count = 2**CURRENT_FEATURES.bucket_bits
    is_example = loss_weights > 0
    labels = is_boundary[is_example]
    if len(np.unique(labels)) < 2:
        return np.full(bucket_count, 1.0 if labels.any() else -1.0)
    buckets = np.column_stack(list(segments.iter_feature_buckets(classifier_name, is_example)))  # [examples, templates]
    template_count = buckets.shape[1]
    used_buckets, column_indices = np.unique(buckets.ravel(), return_inverse=True)  # The cost grows with the columns.
    row_offsets = np.arange(0, buckets.size + 1, template_count)
    features = csr_array((np.ones(buckets.size), column_indices, row_offsets))
    classifier = LogisticRegression(alpha=L2_PENALTIES[classifier_name], solver="newton-cg", tol=1e-6)
    classifier.fit(features, labels, loss_weights[is_example])
    weights = np.full(bucket_count, classifier.intercept_[0] / template_count)
    weights[used_buckets] += classifier.coef_[0]
    return weights.astype(np.float16)
