"""The features of newly trained segmenters. Stored models depend on every value here."""

import struct
from functools import lru_cache

import regex

from distsyn.data.word_features import compute_word_shape, hash_feature, normalize_word
from distsyn.models.segmenter import kinds
from distsyn.models.segmenter.table import FeatureSet, parse_templates

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
_URL_CHARACTER = rf"[[!-~\p{{L}}\p{{M}}]--[<>\"()\[\]{_UNSPACED}]]"
# Parentheses belong to a URL or a DOI only in pairs, and final punctuation belongs to the sentence.
_URL_TAIL = rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*+\)|\[{_URL_CHARACTER}*+\](?=[=\[/]))+(?<=[\w/)=])"
_ATOM_PATTERN = regex.compile(
    r"[\s\x1c-\x1f]*+(?:"  # An atom includes the white space before it.
    r"[A-Za-z]++(?=[ ,])"  # The most frequent case comes first.
    rf"|(?:(?i:https?|ftp)://|www\.|10\.\d{{4,9}}/){_URL_TAIL}"
    r"|[A-Za-z0-9][A-Za-z0-9._+\-]{0,63}+@[A-Za-z0-9.\-]*[A-Za-z0-9]"
    rf"|(?<![A-Za-z0-9&])[@#]_*+[\p{{L}}--[{_UNSPACED}]][\w--[{_UNSPACED}]]*+"  # A handle or a hashtag.
    rf"|[\p{{L}}--[{_UNSPACED}]][[\p{{L}}\p{{M}}\p{{Cf}}\d]--[{_UNSPACED}]]*+"
    r"|\d++|-++|\.++|[!?]++|\*++|=++|_++|~++|\p{Regional_Indicator}{2}"
    r"|[^\s\x1c-\x1f][\p{M}\p{Emoji_Modifier}]*+(?:\u200d\p{So}[\p{M}\p{Emoji_Modifier}]*+)*+)",
    regex.V1,
)
_VOWEL = regex.compile("[aeiouy]|[^ -~]")

# The attributes of a segment:
#   w  lowercase form               c  kind                     l  length, and whether it has a vowel
#   f  w, and white space before    k  c, and white space       s  shape, and white space
#   x  suffix
# and of its paragraph, from `kinds`:
#   b  inside brackets     d  span to the left     e  span to the right     p  capitalization of sentence starts
_SHARED_TEMPLATES = (
    *("c0 c1", "k0 k1", "k-1 k0 k1 k2", "c-1 c0 c1", "c0 c1 c2", "s0", "s1", "s0 s1", "s-1 s0 s1", "s0 s1 s2"),
    *("s-2 s-1 s0 s1", "s0 s1 s2 s3", "s-1 s0 s1 s2", "w0", "w1", "f0 k1", "f0 s1", "f0 f1", "s0 f1 s1", "k0 f1 k1"),
    *("f-1 f0 k1", "f-1 f0 f1", "f-2 f-1 f0 k1", "f-1 s0 s1", "k0 f1 f2", "f0 f1 f2", "k0 s1 f2", "k0 s1 k2 k3"),
)
_TOKEN_TEMPLATES = parse_templates(
    *_SHARED_TEMPLATES,
    *("w0 w1", "w-1 w0", "w1 w2", "w-1 c1", "c0 w2", "w0 c0 f1", "w0 f1 k2", "f1 f2 k2", "l0 c0 f1 k2", "f1 k2 p0"),
    *("f1 k2 b0", "f1 k2 d0"),
)
_SENTENCE_TEMPLATES = parse_templates(
    *_SHARED_TEMPLATES,
    *("w1 c1", "w1 c1 w2", "w1 c1 c2", "w-1 w0", "x0 c0 c1", "c0 x1 c1", "c1 x2 c2", "l-1 c-1 c0 k1", "c0 k1 b0"),
    *("c0 k1 d0", "c0 k1 e0", "c0 k1 p0", "w0 d0", "w1 c1 e0", "c-2 c-1 c0 c1 d0", "c0 c1 c2 c3 e0"),
)


def compute_form_and_shape(word: str) -> tuple[str, str]:
    """Return the lowercase form and the shape of a normalized word. Both are the shape for a number."""
    if word.isdigit():
        return compute_word_shape(word, 4), compute_word_shape(word, 4)
    return word.lower(), compute_word_shape(word, 3)


@lru_cache(200_000)
def _encode_segment(segment: str) -> bytes:
    text = segment.lstrip()
    word = normalize_word(text)
    form, shape = compute_form_and_shape(word)
    has_space = text != segment
    prefix = " " if has_space else ""
    kind = kinds.classify_word(text)
    hashes = map(hash_feature, (form, prefix + form, prefix + shape, form[-2:]))
    return struct.pack("7I", *hashes, kind, 2 * kind + has_space, 2 * min(len(word), 8) + bool(_VOWEL.search(form)))


CURRENT_FEATURES = FeatureSet(
    tensor_prefix="v2.",
    bucket_bits=18,
    atom_pattern=_ATOM_PATTERN,
    attribute_names="wfsxckl",
    encode_segment=_encode_segment,
    context_attributes={
        "b": kinds.detect_brackets,
        "d": kinds.describe_left_span,
        "e": kinds.describe_right_span,
        "p": kinds.describe_capitalization,
    },
    templates={"token": _TOKEN_TEMPLATES, "sentence": _SENTENCE_TEMPLATES},
)
