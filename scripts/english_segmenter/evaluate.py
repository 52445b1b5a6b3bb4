"""Score a segmenter's sentences and tokens against treebanks, by exact span as in CoNLL 2018."""

import argparse
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

from distsyn.data.corpus.paragraphs import split_paragraphs
from distsyn.models.segmenter.model import Segmenter
from distsyn.models.segmenter.training import GoldParagraph, build_paragraph, reconstruct_paragraphs
from distsyn.sentence import Document
from scripts.english_segmenter.corpora import read_treebank


class Boundaries(NamedTuple):
    """A text without its white space, and the end offsets in it."""

    text: str
    token_ends: list[int]
    sentence_ends: list[int]


def collect_boundaries(paragraphs: Iterable[GoldParagraph]) -> Boundaries:
    texts = []
    token_ends = []
    sentence_ends = []
    length = 0
    for paragraph in paragraphs:
        offsets = list(accumulate((not character.isspace() for character in paragraph.text), initial=length))
        texts.append("".join(paragraph.text.split()))
        token_ends += [offsets[end] for end in paragraph.token_ends]
        sentence_ends += [offsets[end] for end in paragraph.sentence_ends]
        length = offsets[-1]
    return Boundaries("".join(texts), token_ends, sentence_ends)


def compute_span_f1(gold_ends: Sequence[int], predicted_ends: Sequence[int]) -> float:
    match_count = len(set(pairwise([0, *gold_ends])) & set(pairwise([0, *predicted_ends])))
    return 200 * match_count / (len(gold_ends) + len(predicted_ends))


def score_segmenter(segmenter: Segmenter, documents: Sequence[Document], gold: Boundaries) -> str:
    """Return the scores on `documents` as a line of text."""
    paragraphs = filter(None, segmenter.segment_paragraphs(documents))
    predicted = collect_boundaries(map(build_paragraph, paragraphs))
    if predicted.text != gold.text:
        raise ValueError("The raw text differs from the treebank's words in more than white space.")
    citation_ends = {match.end() for match in re.finditer(r"etal\.", gold.text)} - set(gold.sentence_ends)
    return (
        f"sentences {compute_span_f1(gold.sentence_ends, predicted.sentence_ends):.2f}, "
        f"tokens {compute_span_f1(gold.token_ends, predicted.token_ends):.2f}, "
        f'"et al." wrongly split {len(citation_ends & set(predicted.sentence_ends))} of {len(citation_ends)}'
    )


def read_raw_documents(directory: Path) -> list[Document]:
    """Return the paragraphs of the .txt files in `directory`, as `distsyn parse` finds them."""
    return [
        paragraph
        for path in sorted(directory.glob("*.txt"))
        for paragraph in split_paragraphs(path.name, [path.read_text("utf-8")], "auto", "utf-8")
        if isinstance(paragraph, Document)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A directory with a segmenter.")
    parser.add_argument(
        "treebanks", type=Path, nargs="+", help="CoNLL-U files, or directories of them with their raw .txt files."
    )
    arguments = parser.parse_args()
    segmenter = Segmenter.from_directory(arguments.model)
    for path in arguments.treebanks:
        paragraphs = list(reconstruct_paragraphs(read_treebank(path)))
        documents = read_raw_documents(path) if path.is_dir() else [Document("", gold.text) for gold in paragraphs]
        print(f"{path}: {score_segmenter(segmenter, documents, collect_boundaries(paragraphs))}")


if __name__ == "__main__":
    main()
