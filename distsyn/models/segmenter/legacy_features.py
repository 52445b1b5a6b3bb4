"""The features of the segmenters that release 0.1.0 stored. Those models depend on every value here."""

import struct
from functools import lru_cache

import regex

from distsyn.data.word_features import hash_feature, normalize_word
from distsyn.models.segmenter.features import compute_form_and_shape
from distsyn.models.segmenter.table import FeatureSet, parse_templates

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ATOM_PATTERN = regex.compile(
    r"[\s\x1c-\x1f]*+(?:"  # An atom includes the white space before it.
    r"[A-Za-z]++(?=[ ,])"  # The most frequent case comes first.
    r"|(?:https?://|www\.)[^\s\x1c-\x1f<>\"]*[\w/]"
    r"|[A-Za-z0-9][A-Za-z0-9._+\-]{0,63}+@[A-Za-z0-9.\-]*[A-Za-z0-9]"
    rf"|[\p{{L}}--[{_UNSPACED_SCRIPTS}]][[\p{{L}}\p{{M}}\p{{Cf}}\d]--[{_UNSPACED_SCRIPTS}]]*+"
    r"|\d++|-++|\.++|[!?]++|\*++|=++|_++|~++"
    r"|[^\s\x1c-\x1f][\p{M}\p{Emoji_Modifier}]*+(?:\u200d\p{So}\p{M}*+)*+)",
    regex.V1,
)
# A template combines the form (f), shape (s) or kind (k) of nearby segments. The boundary is between segments 0 and 1.
_TEMPLATES = parse_templates(
    *("k0 k1", "k-1 k0 k1 k2", "s0", "s1", "s0 s1", "s-1 s0 s1", "s0 s1 s2", "s-2 s-1 s0 s1", "s0 s1 s2 s3"),
    *("s-1 s0 s1 s2", "f0 k1", "f0 s1", "f0 f1", "s0 f1 s1", "k0 f1 s1", "f-1 f0 k1", "f-1 f0 s1", "f-1 f0 f1"),
    *("f-2 f-1 f0 k1", "f-1 s0 s1", "k0 f1 f2", "f0 f1 f2", "k0 s1 f2", "k0 s1 k2 k3"),
)


def _compute_kind(word: str) -> str:
    """Return "a" for a word, "9" for a number or "." for a symbol, with a period if a word or number ends in one."""
    if not word:
        return ""
    if not (word[0].isalpha() or word[0].isdigit()):
        return "."
    kind = "a" if word[0].isalpha() else "9"
    return f"{kind}." if word.endswith(".") else kind


@lru_cache(200_000)
def _encode_segment(segment: str) -> bytes:
    """Return the hashes of the form, shape and kind."""
    text = segment.lstrip()
    word = normalize_word(text)
    form, shape = compute_form_and_shape(word)
    prefix = " " if text != segment else ""
    hashes = [hash_feature(prefix + attribute) for attribute in (form, shape, _compute_kind(word))]
    return struct.pack("3I", *hashes)


LEGACY_FEATURES = FeatureSet(
    tensor_prefix="",
    bucket_bits=17,
    atom_pattern=_ATOM_PATTERN,
    attribute_names="fsk",
    encode_segment=_encode_segment,
    context_attributes={},
    templates={"token": _TEMPLATES, "sentence": _TEMPLATES},
)
