"""Language identification, which keeps text in other languages away from an English parser.

Only positive evidence of another language counts. Short text, code, names and technical terms are undetermined, and
are parsed as English unless the text around them is in another language.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple
from unicodedata import normalize

import regex

from distsyn.console import log
from distsyn.errors import UserError
from distsyn.parsers.base import ENGLISH, ParserConfig

EXCERPT_CHARS = 150  # A long text is represented by three excerpts of this length.
MAX_SAMPLE_TEXTS = 2000
MAX_FOREIGN_FRACTION = 0.5  # Of a dataset's characters.

MIN_FUNCTION_WORD_FRACTION = 0.08
MIN_LOWERCASE_WORDS = 3
MAX_SHORT_WORD_CHARS = 4
MIN_NON_LATIN_LETTERS = 4
MIN_POOLED_PHRASES = 3
MIN_FOREIGN_PROBABILITY = 0.25  # Low, because related languages such as Spanish and Galician divide the probability.
MAX_ENGLISH_PROBABILITY = 0.02

# The identifier also labels English as Nigerian Pidgin, biomedical terms as Latin, and code as "no language".
_ENGLISH_LABELS = (ENGLISH, "pcm")
_INCONCLUSIVE_LABELS = ("la", "zxx")
_STANZA_LANGUAGE_CODES = {"zh": "zh-hans", "wuu": "zh-hans", "yue": "zh-hant", "no": "nb", "ary": "ar", "arz": "ar"}

# Frequent in English and rare in other languages. Most English text is recognized by these alone, which saves loading
# the identifier (0.8 s and 70 MB).
_FUNCTION_WORDS = frozenset(
    {
        *("the", "and", "that", "this", "with", "from", "have", "were", "been", "which", "would", "could", "should"),
        *("their", "they", "there", "these", "those", "you", "your", "his", "she", "what", "when", "where", "who"),
        *("about", "into", "than", "because", "not", "it", "or"),
    }
)
# Latin letters between white space, apart from quotes and punctuation. This excludes URLs, handles and most code.
_PROSE_WORD = regex.compile(
    r"(?<!\S)[\p{Pi}\p{Ps}\"'¿¡]*+(\p{Latin}++(?:['\u2019-]\p{Latin}++)*+)[\p{Pf}\p{Pe}\"'.,;:!?…]*+(?!\S)"
)
_NAME_PARTICLES = regex.compile(r"(?<=\p{Lu}\p{L}+ )(?:(?:van|von|der|den|del?|della|la|le|d[aiou]s?|y|e) )+(?=\p{Lu})")
_LATIN_PHRASES = regex.compile(
    r"\b(?:(?:in|ex) (?:vivo|vitro|situ|silico|utero)|de (?:novo|facto)|et al|per se|ad hoc|a (?:priori|posteriori))\b"
)
_NON_LATIN_WORD = regex.compile(r"[\p{L}--[\p{Latin}\p{Common}]][[\p{L}\p{M}]--[\p{Latin}]]+", regex.V1)
_LATIN_LETTER = regex.compile(r"\p{Latin}")


@cache
def _load_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _extract_excerpt(text: str) -> str:
    """Return a short `text` whole, and otherwise its start, middle and end."""
    if len(text) <= 3 * EXCERPT_CHARS:
        return text
    middle = (len(text) - EXCERPT_CHARS) // 2
    return " ".join([text[:EXCERPT_CHARS], text[middle : middle + EXCERPT_CHARS], text[-EXCERPT_CHARS:]])


def _classify_prose(words: Sequence[str]) -> str | None:
    """Return the identifier's language for `words`, or None if it neither chooses nor rules out English."""
    ranking = _load_identifier().rank(" ".join(words))
    language, probability = ranking[0]
    if language in _ENGLISH_LABELS:
        return ENGLISH
    if language in _INCONCLUSIVE_LABELS or probability < MIN_FOREIGN_PROBABILITY:
        return None
    probabilities = dict(ranking)
    english_probability = sum(probabilities[label] for label in _ENGLISH_LABELS)
    return language if english_probability < MAX_ENGLISH_PROBABILITY else None


def identify_language(text: str) -> str | None:
    """Return the ISO 639 code of the language of `text`, or None if it is undetermined."""
    excerpt = _extract_excerpt(normalize("NFC", text))
    tokens = excerpt.lower().split()
    function_word_count = sum(token in _FUNCTION_WORDS for token in tokens)
    if function_word_count and function_word_count >= MIN_FUNCTION_WORD_FRACTION * len(tokens):
        return ENGLISH

    if not excerpt.isascii():
        non_latin_words = _NON_LATIN_WORD.findall(excerpt)
        letter_count = sum(map(len, non_latin_words))
        if letter_count >= MIN_NON_LATIN_LETTERS and letter_count > len(_LATIN_LETTER.findall(excerpt)):
            return _load_identifier().classify(" ".join(non_latin_words))[0]

    # Names are capitalized, and technical terms are long. Another language shows in its short or accented words.
    excerpt = _LATIN_PHRASES.sub("", excerpt.lower() if excerpt.isupper() else excerpt)
    lowercase_words = [word for word in _PROSE_WORD.findall(_NAME_PARTICLES.sub("", excerpt)) if word[0].islower()]
    if len(set(lowercase_words)) < MIN_LOWERCASE_WORDS:
        return None
    if all(len(word) > MAX_SHORT_WORD_CHARS and word.isascii() for word in lowercase_words):
        return None
    language = _classify_prose(_PROSE_WORD.findall(excerpt))
    if language in (None, ENGLISH):
        return language
    is_english_around_names = _load_identifier().classify(" ".join(lowercase_words))[0] in _ENGLISH_LABELS
    return None if is_english_around_names else language


def find_foreign_languages(texts: Sequence[str]) -> list[str | None]:
    """Return the language of each text that is not English, and None for the others.

    Args:
        texts: Texts that belong together, such as the paragraphs of a document. If most of them are in another
            language, so are the undetermined ones.
    """
    languages = [identify_language(text) for text in texts]
    char_counts = Counter[str | None]()
    for text, language in zip(texts, languages, strict=True):
        char_counts[language] += len(text)

    default_language = char_counts.most_common(1)[0][0] if texts else None
    foreign_char_count = char_counts.total() - char_counts[ENGLISH] - char_counts[None]
    if default_language is None and char_counts[ENGLISH] <= foreign_char_count:
        # Phrases that are each too short to identify may be identifiable together.
        phrases = [text for text, language in zip(texts, languages, strict=True) if not language and " " in text]
        if len(phrases) >= MIN_POOLED_PHRASES:
            default_language = identify_language(" ".join(phrases))
    resolved_languages = (language or default_language for language in languages)
    return [None if language == ENGLISH else language for language in resolved_languages]


def format_remedy(language: str) -> str:
    """Return the settings that select a parser for `language`."""
    return f"parser.kind=stanza parser.lang={_STANZA_LANGUAGE_CODES.get(language, language)}"


class LanguageSample(NamedTuple):
    foreign_fraction: float  # Of the characters.
    language: str  # The most frequent one other than English. Empty if there is none.


def sample_languages(texts: Sequence[str]) -> LanguageSample:
    """Estimate how much of `texts` is not English, from at most `MAX_SAMPLE_TEXTS` evenly spaced texts."""
    sample = texts[:: len(texts) // MAX_SAMPLE_TEXTS + 1]
    char_counts = Counter[str]()
    for text, language in zip(sample, find_foreign_languages(sample), strict=True):
        if language:
            char_counts[language] += len(text)
    if not char_counts:
        return LanguageSample(0, "")
    return LanguageSample(char_counts.total() / sum(map(len, sample)), char_counts.most_common(1)[0][0])


def format_language_error(source: str, sample: LanguageSample) -> str:
    """Return the message that refuses the input named `source`."""
    return (
        f"{source} is not English: {sample.foreign_fraction:.0%} of the sampled text is in another language (detected: "
        f"{sample.language}), and the parser is English. Set {format_remedy(sample.language)}, or set parser.model to "
        "a parser trained on that language. If the text is English, set parser.check_language=false."
    )


def require_language(config: ParserConfig, texts: Iterable[str], source: str) -> None:
    """Refuse a dataset that is mostly not English if the parser is, and report a smaller fraction.

    Args:
        config: The parser. Nothing is checked unless it is known to be English.
        texts: The text that it will parse.
        source: The name of the dataset in messages.
    """
    if not config.requires_english():
        return
    sample = sample_languages(list(texts))
    if sample.foreign_fraction > MAX_FOREIGN_FRACTION:
        raise UserError(format_language_error(source, sample))
    if sample.foreign_fraction:
        log.warning(
            f"{source}: {sample.foreign_fraction:.1%} of the sampled text is not English (mostly {sample.language}). "
            "The English parser gives that text unreliable trees."
        )
