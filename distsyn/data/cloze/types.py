"""Rule-based classification of an English question by its answer's UPOS tags and its options' stems."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

from distsyn.data.cloze.stems import stem_word
from distsyn.data.normalization import normalize_text
from distsyn.sentence import Passage, Sentence

MODALS = {
    *("can", "ca", "cannot", "could", "may", "might", "must", "need", "ought"),
    *("shall", "should", "will", "wo", "would"),
}
AUXILIARY_STEMS = {*MODALS, *map(stem_word, ("be", "have", "do"))}
ARTICLES = {"a", "an", "the"}
INFLECTION_PARTICLES = {"not", "n't", "to", "more", "most", *ARTICLES}
CLAUSE_LINKS = {"that", "which", "what", "who", "whom", "whose", "where", "when", "why", "how", "whether", "if"}
TAGS_BY_TYPE = {
    "verb choice": ("VERB", "AUX"),
    "noun choice": ("NOUN", "PROPN", "NUM"),
    "adjective or adverb": ("ADJ", "ADV"),
    "preposition": ("ADP", "PART"),
    "conjunction": ("CCONJ", "SCONJ"),
    "pronoun or determiner": ("PRON", "DET"),
}


def classify_question(filled_passages: Sequence[Passage], answer_index: int, sentence: Sentence) -> str:
    """Return the grammatical or lexical category that a question tests.

    Args:
        filled_passages: The question with each option filled in.
        answer_index: The index of the correct option.
        sentence: The parse of the correct passage. The others may be ungrammatical, so their tags are unreliable.
    """
    options = [_tokenize_option(passage) for passage in filled_passages]
    answer_passage = filled_passages[answer_index]
    (spans,) = answer_passage.marks
    tags = [tag for span in spans for tag in sentence.upos[sentence.find_overlapping_words(span)] if tag != "PUNCT"]
    has_verb = "VERB" in tags or "AUX" in tags
    if any(options) and all(set(words) <= ARTICLES for words in options):
        return "article"
    if len(tags) > 1 and _has_majority([tuple(sorted(words)) for words in options]):
        return "word order"
    if all(words and words[0] in MODALS for words in options) and not _has_majority([words[0] for words in options]):
        return "modal verb"
    if _has_majority([_get_content_stems(words) for words in options]):
        if not has_verb:
            return "word form"
        non_finite_count = sum(words[0] == "to" or words[0].endswith("ing") for words in options if words)
        return "non-finite verb" if 2 * non_finite_count >= len(options) else "tense"
    if _has_majority([len(words) == 1 and words[0] in CLAUSE_LINKS for words in options]):
        return "clause link"
    if len(spans) == 1 and _has_majority([len(words) > 1 for words in options]):
        start, end = spans[0]
        is_sentence = answer_passage.text[start:][:1].isupper() and not answer_passage.text[end:].strip()[:1].islower()
        has_subject = has_verb and len(tags) > 2 and tags[0] in ("PRON", "NOUN", "PROPN")
        return "clause or reply" if is_sentence or has_subject else "collocation"
    return next((name for tag in tags for name, type_tags in TAGS_BY_TYPE.items() if tag in type_tags), "other")


def _tokenize_option(passage: Passage) -> list[str]:
    option = normalize_text(" ".join(passage.text[start:end] for start, end in passage.marks[0]))
    return re.findall(r"\w+?(?=n't)|n't|'?\w+", option.lower().replace("\u2019", "'"))


def _get_content_stems(words: Sequence[str]) -> frozenset[str]:
    """Return the stems without particles and auxiliaries, or the last auxiliary if nothing else remains."""
    stems = [stem_word(word) for word in words if word not in INFLECTION_PARTICLES]
    return frozenset([stem for stem in stems if stem not in AUXILIARY_STEMS] or stems[-1:])


def _has_majority(values: Sequence[Hashable]) -> bool:
    """Return whether one truthy value makes up more than half of `values`."""
    return 2 * max(Counter(filter(None, values)).values(), default=0) > len(values)
