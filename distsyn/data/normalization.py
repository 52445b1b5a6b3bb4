"""Unicode normalization (NFC) of model input, so that canonically equivalent text gets the same vectors.

Stored text and reported offsets are never normalized. The spans that these functions return index the normalized
text, and serve only to align words with subword tokens.
"""

import unicodedata
from dataclasses import replace
from itertools import chain, pairwise

from distsyn.sentence import Multiword, Passage, Sentence, Span


def normalize_text(text: str) -> str:
    """Return `text` in NFC. Text that is already in NFC is not copied."""
    return unicodedata.normalize("NFC", text)


def fold_text(text: str) -> str:
    """Return a comparison key that ignores Unicode normalization form, case and the amount of whitespace."""
    return " ".join(normalize_text(text).casefold().split())


def normalize_sentence(sentence: Sentence) -> Sentence:
    """Return `sentence` with its words in NFC and its spans shifted to match. The first word keeps its offset."""
    written_forms = [*sentence.words, *(token.text for token in sentence.multiwords)]
    if unicodedata.is_normalized("NFC", " ".join(written_forms)):
        return sentence
    text, text_spans = sentence.reconstruct_text()
    text_offsets = dict(zip(chain(*sentence.spans), chain(*text_spans), strict=True))
    boundaries = sorted(text_offsets)
    new_offsets = {boundaries[0]: boundaries[0]}
    for start, end in pairwise(boundaries):
        segment = text[text_offsets[start] : text_offsets[end]]
        new_offsets[end] = new_offsets[start] + len(normalize_text(segment))
    return replace(
        sentence,
        words=[normalize_text(word) for word in sentence.words],
        starts=[new_offsets[start] for start in sentence.starts],
        ends=[new_offsets[end] for end in sentence.ends],
        multiwords=[
            Multiword(new_offsets[token.start], new_offsets[token.end], normalize_text(token.text))
            for token in sentence.multiwords
        ],
    )


def normalize_passage(passage: Passage) -> Passage:
    """Return `passage` with its text in NFC and its marks and atoms shifted to match."""
    if unicodedata.is_normalized("NFC", passage.text):
        return passage

    def map_offset(offset: int) -> int:
        return len(normalize_text(passage.text[:offset]))

    def map_spans(spans: tuple[Span, ...]) -> tuple[Span, ...]:
        return tuple((map_offset(start), map_offset(end)) for start, end in spans)

    return Passage(normalize_text(passage.text), tuple(map(map_spans, passage.marks)), map_spans(passage.atoms))
