"""Applies language identification to a corpus: a check before parsing, and a filter for each shard."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate, groupby

from distsyn.data.corpus.counts import get_position
from distsyn.data.corpus.reader import Corpus, batch_by_characters
from distsyn.data.pretraining.text_source import Texts
from distsyn.errors import UserError
from distsyn.parsers.language import (
    MAX_FOREIGN_FRACTION,
    LanguageSample,
    find_foreign_languages,
    format_language_error,
    format_remedy,
    sample_languages,
)
from distsyn.sentence import Document, Rejection, Sentence

FOREIGN_LANGUAGE_REASON = "not English"  # The start of a rejection's reason.
SAMPLE_POSITION_COUNT = 16
# Only the start of a file can be read cheaply. A longer sample must confirm that the corpus is not English.
SAMPLE_CHARS = (100_000, 4_000_000)


def _get_parser_input(text: Document | Sentence) -> str:
    """Return the raw text that a parser would annotate, which is empty for a sentence that already has a tree."""
    if isinstance(text, Document):
        return text.text
    return "" if text.heads else text.reconstruct_text()[0]


def _sample_corpus(corpus: Corpus, char_count: int) -> LanguageSample:
    """Read about `char_count` characters, from the files at evenly spaced byte positions of `corpus`."""
    file_ends = list(accumulate(path.stat().st_size for path in corpus.files))
    positions = ((index + 0.5) / SAMPLE_POSITION_COUNT * file_ends[-1] for index in range(SAMPLE_POSITION_COUNT))
    texts: list[str] = []
    for file_index, position_count in Counter(bisect_right(file_ends, position) for position in positions).items():
        file_corpus = Corpus([corpus.files[file_index]], corpus.config, max_rejected=1)
        file_char_count = char_count * position_count // SAMPLE_POSITION_COUNT
        texts += map(_get_parser_input, next(batch_by_characters(file_corpus, file_char_count), []))
    return sample_languages(texts)


def require_english_corpus(corpus: Corpus, source: str) -> None:
    """Refuse a corpus that is mostly in another language, unless its `max_rejected` allows losing that much.

    Args:
        corpus: The text to parse. At least one file is not empty.
        source: The name of the corpus in the message.
    """
    for char_count in SAMPLE_CHARS:
        sample = _sample_corpus(corpus, char_count)
        if sample.foreign_fraction < 1 and sample.foreign_fraction <= max(MAX_FOREIGN_FRACTION, corpus.max_rejected):
            return
    advice = " To parse only the English part, set max_rejected=1." if sample.foreign_fraction < 1 else ""
    raise UserError(format_language_error(source, sample) + advice)


def reject_foreign_texts(texts: Texts, rejections: list[Rejection]) -> Texts:
    """Return the texts that an English parser can take, and append the others to `rejections`."""
    accepted_texts = []
    for _, group in groupby(texts, key=lambda text: get_position(text)[0]):
        document_texts = list(group)
        parser_inputs = [_get_parser_input(text) for text in document_texts]
        languages = find_foreign_languages(parser_inputs)
        for text, parser_input, language in zip(document_texts, parser_inputs, languages, strict=True):
            if language and parser_input:
                reason = f"{FOREIGN_LANGUAGE_REASON} (detected: {language}); parse it with {format_remedy(language)}"
                rejections.append(Rejection(*get_position(text), reason))
            else:
                accepted_texts.append(text)
    return accepted_texts
