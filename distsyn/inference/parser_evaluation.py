"""Scores a parser end to end, from a treebank's raw text, with the official CoNLL 2018 evaluation script."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
from udtools import udeval

from distsyn.config.base import Config
from distsyn.config.recipes import apply_overrides, validate_values
from distsyn.data.datasets.conllu import format_conllu, read_entries
from distsyn.data.splits import read_split_sources
from distsyn.distributed import slurm_job
from distsyn.distributed.hardware import DeviceChoice, count_gpus, disable_malloc_trimming
from distsyn.errors import UserError
from distsyn.parsers import ParserChoice, ParserConfig
from distsyn.parsers.language import require_language
from distsyn.sentence import Document, Sentence

# The script's other metrics need XPOS tags, features or enhanced dependencies, which a `Sentence` does not have.
METRIC_NAMES = ("Tokens", "Sentences", "Words", "UPOS", "Lemmas", "UAS", "LAS", "CLAS", "BLEX")
LEMMA_METRIC_NAMES = ("Lemmas", "BLEX")


class _EvaluationConfig(Config):
    parser: ParserChoice
    device: DeviceChoice = Field("auto", description="Device type for the parser. `auto` uses a GPU if there is one.")


def evaluate_configured_parser(treebank_path: Path, overrides: Sequence[str]) -> dict[str, float]:
    """Implement `distsyn evaluate-parser`. This changes the process's allocator settings."""
    config = validate_values(_EvaluationConfig, apply_overrides({}, overrides), "evaluate-parser")
    disable_malloc_trimming()
    return evaluate_parser(config.parser, treebank_path, "cuda" if count_gpus(config.device) else "cpu")


def evaluate_parser(config: ParserConfig, treebank_path: Path, device: str = "cpu") -> dict[str, float]:
    """Parse the raw text of a treebank, and return the result of `compute_f1_scores`.

    Args:
        config: The parser.
        treebank_path: A CoNLL-U file, or a directory or archive whose test split is used.
        device: A torch device name.
    """
    gold_sentences = read_gold_sentences(treebank_path)
    paragraphs = join_paragraphs(gold_sentences)
    config.fetch(download=not slurm_job.is_inside_job())
    require_language(config, (paragraph.text for paragraph in paragraphs), str(treebank_path))
    predicted_sentences = config.build(device).parse_documents(paragraphs)
    try:
        return compute_f1_scores(gold_sentences, predicted_sentences)
    except udeval.UDError as error:
        raise UserError(f"The CoNLL 2018 script cannot score this parser on {treebank_path}: {error}") from None


def read_gold_sentences(treebank_path: Path) -> list[Sentence]:
    """Read a treebank in which every sentence has a tree."""
    sentences = []
    for source in read_split_sources(treebank_path, "test"):
        for entry in read_entries(source, exact_spacing=True):
            if not entry.sentence.heads:
                raise UserError(
                    f"{source.name}:{entry.line_number}: this sentence has no gold tree. Fill its HEAD and DEPREL "
                    "columns, or delete it."
                )
            sentences.append(entry.sentence)
    if not sentences:
        raise UserError(f"{treebank_path} contains no sentences. Pass a CoNLL-U file with gold trees.")
    return sentences


def join_paragraphs(sentences: Iterable[Sentence]) -> list[Document]:
    """Return the raw paragraphs of a treebank, in which nothing marks the sentence boundaries."""
    paragraphs: list[list[Sentence]] = []
    for sentence in sentences:
        previous = paragraphs[-1][-1] if paragraphs else None
        if previous and previous.doc_id == sentence.doc_id and 0 <= sentence.starts[0] - previous.ends[-1] <= 1:
            paragraphs[-1].append(sentence)
        else:
            paragraphs.append([sentence])
    return [
        Document(joined.doc_id, joined.reconstruct_text().text, joined.starts[0])
        for joined in map(Sentence.concatenate_sentences, paragraphs)
    ]


def compute_f1_scores(gold_sentences: Sequence[Sentence], predicted_sentences: Sequence[Sentence]) -> dict[str, float]:
    """Return each metric's F1 score from 0 to 1, by its lower-cased name. Two need lemmas on both sides."""
    scores = udeval.evaluate(_load_for_scoring(gold_sentences), _load_for_scoring(predicted_sentences))
    has_lemmas = all(any(sentence.lemmas for sentence in side) for side in (gold_sentences, predicted_sentences))
    return {name.lower(): scores[name].f1 for name in METRIC_NAMES if has_lemmas or name not in LEMMA_METRIC_NAMES}


def _load_for_scoring(sentences: Sequence[Sentence]) -> Any:
    text = "".join(format_conllu(sentence, sent_id, False) for sent_id, sentence in enumerate(sentences, 1))
    return udeval.load_conllu(io.StringIO(text), "", {"multiple_roots_okay": True})
