"""Reads the treebanks, and combines them with generated examples into the training set."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus
from distsyn.data.datasets.conllu import read_entries
from distsyn.data.io.sources import read_sources
from distsyn.models.segmenter.training import GoldParagraph, TokenLabels, build_paragraph, reconstruct_paragraphs
from distsyn.sentence import Document, Sentence
from scripts.english_segmenter.examples import ExampleGenerator

CRAFT_WEIGHT = 0.2
SPOKEN_WEIGHT = 0.3
GENERATED_WEIGHT = 0.2
JUNCTION_WEIGHT = 0.1
PROSE_WEIGHT = 0.5

# A sentence whose only final mark is a period that cannot belong to an abbreviation.
_PLAIN_SENTENCE = re.compile(r"[A-Z][^.!?<>&]{20,}(?:[a-z]{5}|\d{4}|\))\.(?= [A-Z]|$)")


def read_treebank(path: Path) -> list[Sentence]:
    """Read a CoNLL-U file, or a directory of them in which each has its raw text in a .txt file, as CRAFT's do."""
    if not path.is_dir():
        return [entry.sentence for source in read_sources(path) for entry in read_entries(source, exact_spacing=True)]
    return [
        sentence
        for file in sorted(path.glob("*.conllu"))
        for sentence in _restore_spacing(read_treebank(file), file.with_suffix(".txt").read_text("utf-8"))
    ]


def _restore_spacing(sentences: Sequence[Sentence], text: str) -> Iterator[Sentence]:
    """Shift `sentences`, which have no multiword tokens, so that each line break of `text` is a paragraph break."""
    separators = re.split(r"\S", text)  # The white space before each other character.
    character_index = 0
    end = 0
    for sentence in sentences:
        separator = separators[character_index]
        gap = 2 if "\n" in separator else min(len(separator), 1)
        shift = end + gap - sentence.starts[0]
        starts = [offset + shift for offset in sentence.starts]
        ends = [offset + shift for offset in sentence.ends]
        yield replace(sentence, starts=starts, ends=ends)
        character_index += len("".join("".join(sentence.words).split()))
        end = ends[-1]


def read_plain_prose(path: Path) -> Iterator[GoldParagraph]:
    """Yield the leading sentences of each paragraph of a text corpus, for as long as their boundaries are certain.

    Edited prose teaches that a capital after a word, as in a name, rarely starts a sentence.
    """
    for paragraph in Corpus([path], TextConfig()):
        assert isinstance(paragraph, Document), f"{path} must be raw text"
        text = " " + " ".join(paragraph.text.split())
        ends = [0]
        while match := _PLAIN_SENTENCE.match(text, ends[-1] + 1):
            ends.append(match.end())
        if ends[-1]:
            yield GoldParagraph(text[: ends[-1]], [], [], ends[1:], ends[1:], token_labels=TokenLabels.NONE)


def build_training_set(
    ewt: Sequence[Sentence], craft: Sequence[Sentence], spoken: Sequence[Sentence], prose: Iterable[GoldParagraph]
) -> list[GoldParagraph]:
    """Return the weighted paragraphs. Only EWT and the generated examples define word conventions."""
    paragraphs = list(reconstruct_paragraphs(ewt))
    paragraphs += [
        paragraph._replace(weight=CRAFT_WEIGHT, token_labels=TokenLabels.AT_PERIODS)
        for paragraph in reconstruct_paragraphs(craft)
    ]
    paragraphs += [
        paragraph._replace(weight=SPOKEN_WEIGHT, token_labels=TokenLabels.NONE)
        for paragraph in reconstruct_paragraphs(spoken)
    ]
    paragraphs += [paragraph._replace(weight=PROSE_WEIGHT) for paragraph in prose]
    paragraphs += [*_iter_junctions(ewt), *_iter_junctions(craft)]
    paragraphs += [paragraph._replace(weight=GENERATED_WEIGHT) for paragraph in ExampleGenerator(ewt).iter_paragraphs()]
    return paragraphs


def _iter_junctions(sentences: Sequence[Sentence]) -> Iterator[GoldParagraph]:
    """Yield the sentences on both sides of each paragraph break, joined as in text that has lost its line breaks."""
    for previous, sentence in pairwise(sentences):
        if sentence.doc_id == previous.doc_id and sentence.starts[0] - previous.ends[-1] > 1:
            paragraph = build_paragraph([previous, sentence])
            junction = paragraph.sentence_ends[0]
            span = (junction - 20, junction + 20)
            yield paragraph._replace(weight=JUNCTION_WEIGHT, token_labels=TokenLabels.NONE, labelled_span=span)
