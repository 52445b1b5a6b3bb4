"""Generates labelled paragraphs from real sentences and generated phrases."""

import random
import re
from collections.abc import Iterator, Sequence

from distsyn.models.segmenter.training import GoldParagraph, build_paragraph
from distsyn.sentence import Sentence
from scripts.english_segmenter.phrases import TEMPLATES_BY_TAG, PhraseGenerator

SUBSTITUTION_COUNTS = {"PROPN": 9000, "NUM": 6000, "NOUN": 3500}
PASSAGE_COUNT = 3000
STARTING_TAGS = ("ADP", "ADV", "AUX", "CCONJ", "DET", "INTJ", "PRON", "SCONJ", "VERB")
FINAL_PHRASE_FRACTION = 0.3

# `{s}` is a real sentence without its final mark, and `{l}` one that starts in lowercase. A line break ends a sentence.
PASSAGE_TEMPLATES = (
    # Quotations.
    *('"|{s}|?|" {speaker} asked|.\n {s}|.', '"|{s}|!|" said {name}|.\n "|{s}|.|"', '"|{s}|,|" {name} said|.\n {s}|.'),
    *('{name} said|, "|{s}|.|"\n {s}|.', '"|{s}|?|"\n "|{s}|.|"\n {s}|.', '"|{s}|!|"\n {s}|.', '"|{s}|.\n {s}|.|"'),
    *('"|{s}|!|" {speaker} cried|.\n {s}|.', '{s} "|{name} {name}|!|" and {l}|.', '{s} "|{word}|"|.\n {s}|.'),
    "{name} said|, '|{s}|.|'\n '|{s}|?|' {speaker} asked|.",
    # Brackets, and references after the final mark.
    *("{s}|.\n (|{s}|.|)\n {s}|.", "{s}|.|[|{number}|]\n {s}|.", "{s}|.|[|{number}|]|[|{number}|]\n {s}|."),
    *("{s}|. [|{number}|]\n {s}|.", "{s}|.|{superscript}\n {s}|.", "{s} (|{s}|.|) and {l}|."),
    *("{s}|.|{number}\n {s}|.", "{s}|.|{number}|,|{number}\n {s}|.", "{s}|.|{number}|\u2013|{number}\n {s}|."),
    *("{s}|.\n (|{name}|.|)\n {next}", "{s}|.\n {name}|.\n {next}"),
    # Lists and numbered headings within a line.
    *("{s}|.\n {digit}|. {s}|.\n {digit}|. {s}|.", "{s}|.\n {digit}|) {s}|.\n {digit}|) {s}|."),
    *("{s}|.\n (|{letter}|) {s}|.\n (|{letter}|) {s}|.", "\u2022 {s}\n \u2022 {s}|.\n \u2022 {s}"),
    *("{digit}.{digit} {name} {name}\n {s}|.", "{s}|.\n {letter}|. {s}|.\n {letter}|. {s}|."),
    # Ellipses, a missing space, and a sentence that starts with a symbol or a number.
    *("{s} . . . {l}|.", "{s} [|...|] {l}|.", "{s}|\u2026 {l}|.", "{s}|.\n{s}|.", "{s}|.\n @{word} {l}|."),
    *("{s}|.\n {number} {word} {l}|.", "{s} in {year}|.\n {s}|.", "{s} https://{word}.{domain}/{word}\n {s}|."),
    # Other scripts' final marks.
    *("{han}|\uff0c|{han}|\u3002\n{han}|\uff01\n{han}|\uff1f\n{han}|\u3002", "{han}|\u3002\n {s}|."),
    "{han}|\uff1a|\u201c|{han}|\u3002|\u201d\n\u201c|{han}|\uff1f|\u201d\n{han}|\u3001|{han}|\u3002",
)
_TOKEN = re.compile(r"( ?)([^ |\n]+)\|?(\n?)")
_OPENING_QUOTE = re.compile(r'(?<!\S)"')


def format_tokens(sentence: Sentence) -> list[str]:
    """Return each surface token of `sentence` in phrase notation, with its separator before it."""
    paragraph = build_paragraph([sentence])
    starts = [0, *paragraph.token_ends]
    tokens = [paragraph.text[start:end] for start, end in zip(starts, paragraph.token_ends, strict=False)]
    return [token if token[0] == " " else f"|{token}" for token in tokens]


def parse_notation(notation: str) -> GoldParagraph:
    """Convert phrase notation, in which a line break ends a sentence, to a paragraph."""
    paragraph = GoldParagraph("", [], [], [], [])
    text = ""
    for space, token, line_break in _TOKEN.findall(" " + notation.strip() + "\n"):
        text += space + token
        paragraph.words.append(token)
        paragraph.word_ends.append(len(text))
        paragraph.token_ends.append(len(text))
        if line_break:
            paragraph.sentence_ends.append(len(text))
    return paragraph._replace(text=text)


def _measure_text(notation: str) -> int:
    return len(notation.replace("|", "").replace("\n", ""))


class ExampleGenerator:
    """Generates paragraphs from the well-formed sentences among `sentences`, which have UPOS tags."""

    def __init__(self, sentences: Sequence[Sentence], seed: int = 0) -> None:
        self.rng = random.Random(seed)
        self.sentences = list(filter(_is_well_formed, sentences))
        tagged_words = {pair for sentence in sentences for pair in zip(sentence.words, sentence.upos, strict=True)}
        words_by_slot = {
            "name": sorted(
                word for word, tag in tagged_words if tag == "PROPN" and re.fullmatch("[A-Z][a-z]{2,}", word)
            ),
            "word": sorted(word for word, tag in tagged_words if tag == "NOUN" and re.fullmatch("[a-z]{3,}", word)),
            "speaker": ["he", "she", "they", "the man", "I"],
            "superscript": list("\u00b9\u00b2\u00b3\u2074\u2075"),
        }
        texts = ["".join(format_tokens(sentence)[:-1]).strip() for sentence in self.sentences if len(sentence) < 25]
        words_by_slot["s"] = texts
        # With equally many sentences for each first word, a rare one is also learned to start a sentence.
        texts_by_first_word = {
            sentence.words[0]: "".join(format_tokens(sentence)).strip()
            for sentence in sentences
            if sentence.words[0].istitle() and sentence.upos[0] in STARTING_TAGS and "|" not in "".join(sentence.words)
        }
        words_by_slot["next"] = [*texts_by_first_word.values(), *(f"{text}|." for text in texts[::10])]
        words_by_slot["l"] = [text[0].lower() + text[1:] for text in texts if text[1].islower()]
        self.phrases = PhraseGenerator(self.rng, words_by_slot)

    def iter_paragraphs(self) -> Iterator[GoldParagraph]:
        for tag, count in SUBSTITUTION_COUNTS.items():
            positions = [
                (sentence, index)
                for sentence in self.sentences
                for index, word_tag in enumerate(sentence.upos)
                if word_tag == tag and _is_replaceable(sentence, index)
            ]
            final_positions = [(sentence, index) for sentence, index in positions if index == len(sentence) - 2]
            for _ in range(count):
                is_final = self.rng.random() < FINAL_PHRASE_FRACTION
                sentence, index = self.rng.choice(final_positions if is_final else positions)
                yield self._substitute_word(sentence, index, self.rng.choice(TEMPLATES_BY_TAG[tag]))
        for _ in range(PASSAGE_COUNT):
            paragraph = parse_notation(self.phrases.fill_template(self.rng.choice(PASSAGE_TEMPLATES)))
            if self.rng.random() < 0.5:
                text = _OPENING_QUOTE.sub("\u201c", paragraph.text).replace('"', "\u201d")
                paragraph = paragraph._replace(text=text)
            yield paragraph._replace(labelled_span=(0, len(paragraph.text)))

    def _substitute_word(self, sentence: Sentence, index: int, template: str) -> GoldParagraph:
        """Replace a word with a phrase, between two other sentences. Only the phrase's boundaries are labelled."""
        tokens = format_tokens(sentence)
        phrase = self.phrases.fill_template(template)
        if index == 0:
            phrase = phrase[0].upper() + phrase[1:]
        left = "".join(tokens[:index])
        if self.rng.random() < 0.6:
            left = self.phrases.fill_template(" {s}|.\n") + left
        right = "".join(tokens[index + 1 :])
        if right == "|." and phrase.endswith("."):  # One period ends the abbreviation and the sentence.
            phrase = phrase[:-1]
        if self.rng.random() < 0.8:
            right += self.phrases.fill_template("\n {next}")
        start = _measure_text(left)
        end = start + 1 + _measure_text(phrase) + (right[0] == "|")
        return parse_notation(f"{left} {phrase}{right}")._replace(labelled_span=(start, end))


def _is_well_formed(sentence: Sentence) -> bool:
    """Return whether `sentence` is capitalized prose with a final period and no symbols of the notation."""
    text = sentence.reconstruct_text().text
    is_prose = re.fullmatch(r"[A-Z][^|{}\".!?]*[\w)]\.", text) is not None
    return is_prose and len(sentence) >= 5 and sentence.words[-1] == "." and not sentence.multiwords


def _is_replaceable(sentence: Sentence, index: int) -> bool:
    """Return whether a word follows a space and is not part of a longer name, number or hyphenated word."""
    follows_space = index == 0 or sentence.starts[index] > sentence.ends[index - 1]
    is_delimited = sentence.starts[index + 1] > sentence.ends[index] or sentence.words[index + 1] in ".,"
    return follows_space and is_delimited and (index == 0 or sentence.upos[index - 1] != sentence.upos[index])
