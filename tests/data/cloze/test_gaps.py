import random

import pytest

from distsyn.data.cloze.gaps import QuestionGenerator
from distsyn.sentence import Sentence
from tests.support import WORDS


def generate_questions(word_lists, tags, distractors):
    sentences = [Sentence.from_words(words) for words in word_lists]
    for sentence in sentences:
        sentence.upos = tags
    generator = QuestionGenerator(sentences, seed=0, distractors=distractors)
    return [question for sentence in sentences for question in generator.generate_questions(sentence)]


def test_forms_of_one_stem_are_equally_likely_to_be_the_answer():
    forms = random.Random(0).choices(["go", "went", "going", "cat"], [10, 3, 1, 5], k=8000)
    questions = generate_questions([["so", form, "now"] for form in forms], ["X", "VERB", "X"], "stem")
    assert {frozenset(question["options"]) for question in questions} == {frozenset(["go", "went", "going"])}
    assert sum(question["answer"] == "go" for question in questions) / len(questions) == pytest.approx(1 / 3, abs=0.04)


def test_choosing_the_most_frequent_option_scores_at_chance():
    rng = random.Random(0)
    zipf_weights = [1 / rank for rank in range(1, len(WORDS) + 1)]
    questions = generate_questions([rng.choices(WORDS, zipf_weights, k=20) for _ in range(500)], ["VERB"] * 20, "class")
    correct_count = sum(min(question["options"], key=WORDS.index) == question["answer"] for question in questions)
    assert correct_count / len(questions) == pytest.approx(0.25, abs=0.025)
