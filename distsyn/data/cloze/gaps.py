"""Generates cloze questions from parsed sentences."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from distsyn.data.cloze.blanks import BLANK
from distsyn.data.cloze.stems import stem_word
from distsyn.sentence import Sentence

Distractors = Literal["class", "stem", "any"]

OPTION_COUNT = 4
MIN_SENTENCE_WORDS = 6
MAX_SENTENCE_WORDS = 30
MIN_ALPHABETIC_FRACTION = 0.7
WORD_CLASSES = ("ADP", "AUX", "CCONJ", "DET", "PRON", "SCONJ", "VERB")  # The UPOS tags that grammar constrains most.


class _Gap(NamedTuple):
    word_index: int
    pool_key: str  # The words with the same key are this word's possible distractors.


def is_usable(sentence: Sentence) -> bool:
    """Return whether `sentence` is prose of a suitable length, with nothing that would be read as a blank."""
    if not MIN_SENTENCE_WORDS <= len(sentence) <= MAX_SENTENCE_WORDS:
        return False
    is_prose = sum(word.isalpha() for word in sentence.words) >= MIN_ALPHABETIC_FRACTION * len(sentence)
    return is_prose and not BLANK.search(sentence.reconstruct_text()[0])


class QuestionGenerator:
    """Generates questions whose options are equally likely to be the answer, so that frequency scores at chance.

    Args:
        sentences: The parsed text from which distractors are sampled.
        seed: Seeds the sampling and the order of the options.
        distractors: What a distractor shares with the answer: its UPOS tag, its stem, or nothing.
        classes: The UPOS tags of the words that may be blanked out.
    """

    def __init__(
        self,
        sentences: Sequence[Sentence],
        seed: int,
        distractors: Distractors = "class",
        classes: Collection[str] = WORD_CLASSES,
    ) -> None:
        self.rng = random.Random(seed)
        self.distractors = distractors
        self.classes = classes
        self.pools: dict[str, list[str]] = defaultdict(list)
        for sentence in sentences:
            for gap in self._find_gaps(sentence):
                self.pools[gap.pool_key].append(sentence.words[gap.word_index])
        self.top_counts = {key: dict(Counter(words).most_common(OPTION_COUNT)) for key, words in self.pools.items()}

    def generate_questions(self, sentence: Sentence) -> Iterator[dict[str, Any]]:
        """Yield at most one question record per word of `sentence`, which must be one of the generator's."""
        text, spans = sentence.reconstruct_text()
        for gap in self._find_gaps(sentence):
            answer = sentence.words[gap.word_index]
            options = self._sample_options(answer, gap.pool_key)
            if len(options) > 1:
                self.rng.shuffle(options)
                start, end = spans[gap.word_index]
                yield {"question": f"{text[:start]}___{text[end:]}", "options": options, "answer": answer}

    def _find_gaps(self, sentence: Sentence) -> Iterator[_Gap]:
        """Yield the lower-case words of the selected classes that have a space on both sides."""
        text, spans = sentence.reconstruct_text()
        for index, (word, tag, (start, end)) in enumerate(zip(sentence.words, sentence.upos, spans, strict=True)):
            if tag in self.classes and word.isalpha() and word.islower() and text[start - 1 : end + 1] == f" {word} ":
                yield _Gap(index, self._get_pool_key(word, tag))

    def _get_pool_key(self, word: str, tag: str) -> str:
        if self.distractors == "stem":
            return stem_word(word)
        return tag if self.distractors == "class" else ""

    def _sample_options(self, answer: str, pool_key: str) -> list[str]:
        """Return the options, including `answer`, or an empty list if the sample is rejected."""
        if self.distractors == "stem":  # Each form is subsampled to the frequency of the rarest option.
            counts = self.top_counts[pool_key]
            is_accepted = answer in counts and self.rng.random() * counts[answer] < min(counts.values())
            return list(counts) if is_accepted else []
        # Distractors have the answer's distribution. Resampling only a repeated word would favor rare words.
        options = [answer, *self.rng.choices(self.pools[pool_key], k=OPTION_COUNT - 1)]
        return options if len(set(options)) == OPTION_COUNT else []
