"""Word features of the built-in parser's models. Stored models depend on every value that these functions return."""

import re
import unicodedata
import zlib

MAX_WORD_CHARS = 40

_ASCII_PUNCTUATION = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'"),
        **dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"'),
        **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
        **dict.fromkeys("\u2014\u2015", "--"),
        "\u2026": "...",
    }
)
_CLASS_BY_CATEGORY = {"Lu": "X", "Lt": "X", "Ll": "x", "Lo": "o", "Lm": "o", "Nd": "9", "Mn": "", "Mc": "", "Cf": ""}


def _classify_character(character: str) -> str:
    return _CLASS_BY_CATEGORY.get(unicodedata.category(character), character)


_ASCII_CLASSES = {code_point: _classify_character(chr(code_point)) for code_point in range(128)}
_EXCESS_REPEAT_PATTERNS = {length: re.compile(rf"(.)(?=\1{{{length}}})") for length in (2, 3, 4)}


def normalize_word(word: str) -> str:
    """Return `word` in NFC with ASCII quotes and dashes, as in most treebanks. A long word loses its middle."""
    word = unicodedata.normalize("NFC", word)
    if len(word) > MAX_WORD_CHARS:
        word = unicodedata.normalize("NFC", word[: MAX_WORD_CHARS // 2] + word[-MAX_WORD_CHARS // 2 :])
    return word.translate(_ASCII_PUNCTUATION)


def compute_word_shape(word: str, max_run_length: int) -> str:
    """Return the character classes of `word`. With `max_run_length=2`, "Covid-19" gives "Xxx-99"."""
    classes = word.translate(_ASCII_CLASSES) if word.isascii() else "".join(map(_classify_character, word))
    return _EXCESS_REPEAT_PATTERNS[max_run_length].sub("", classes)


def hash_feature(text: str) -> int:
    """Return a 32-bit hash of `text` that is the same in every process."""
    return zlib.crc32(text.encode(errors="replace"))
