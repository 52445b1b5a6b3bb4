"""`distsyn questions generate`: generates a cloze dataset from parsed shards, for users who have no labelled data."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt

from distsyn.config.base import Config, ResolvedPath
from distsyn.console import log
from distsyn.data.cloze.gaps import WORD_CLASSES, Distractors, QuestionGenerator, is_usable
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.phrases import Phrase, PhraseMatcher, normalize_phrases
from distsyn.data.corpus.reader import Corpus
from distsyn.data.corpus.sample import ensure_sample_text
from distsyn.data.normalization import fold_text, normalize_text
from distsyn.errors import UserError
from distsyn.parsers import ParserConfig
from distsyn.sentence import Document, Sentence
from distsyn.stages.base import Stage
from distsyn.storage.atomic import create_output_directory
from distsyn.storage.cache import build_cache_directory
from distsyn.storage.fingerprints import compute_fingerprint
from distsyn.storage.formats.shards import ShardDirectory, read_shards, write_shard
from distsyn.storage.json_files import write_json_lines
from distsyn.storage.output_paths import check_output_path

SAMPLE_PARAGRAPH_COUNT = 600
SAMPLE_QUESTION_COUNT = 600
SENTENCES_READ_PER_QUESTION = 20
SPLIT_CYCLE = ("test", "dev", *["train"] * 8)


class GenerationConfig(Config):
    """How questions are generated from sentences."""

    count: PositiveInt = Field(2000, description="Approximate total number of questions, if the text allows.")
    distractors: Distractors = Field(
        "class", description="What distractors share with the answer: its UPOS tag, its stem, or nothing (`any`)."
    )
    classes: tuple[str, ...] = Field((), description="UPOS tags to blank out. By default, verbs and function words.")
    seed: int = Field(0, description="Random seed for the split and the distractors.")


class QuestionsGenerateConfig(GenerationConfig):
    """The settings of `distsyn questions generate`."""

    shards: ResolvedPath = Field(description="The output directory of `distsyn parse`.")


class _SentenceQuestions(NamedTuple):
    phrase: Phrase  # The sentence's words, without case or punctuation.
    split: str
    records: list[dict[str, Any]]


class GenerateQuestionsStage(Stage[QuestionsGenerateConfig]):
    """Writes train, dev and test files, and `text/`: shards for pretraining that omit the dev and test sentences."""

    config_class = QuestionsGenerateConfig

    def list_inputs(self, config: QuestionsGenerateConfig) -> list[Path]:
        return [config.shards]

    def validate_config(self, config: QuestionsGenerateConfig, output_directory: Path) -> None:
        check_output_path(output_directory, {"SHARDS": config.shards})
        ShardDirectory(config.shards).list_shard_paths()

    def run(self, config: QuestionsGenerateConfig, output_directory: Path) -> None:
        self.validate_config(config, output_directory)
        with create_output_directory(output_directory) as directory:
            _write_dataset(read_shards(config.shards), config, directory)


def build_sample_questions(parser: ParserConfig, parser_fingerprint: str, cache_directory: Path) -> Path:
    """Return the cached directory of a dataset that `parser` generates from the built-in sample text."""

    def write_sample_dataset(directory: Path) -> None:
        corpus = Corpus([ensure_sample_text(cache_directory)], TextConfig())
        paragraphs = list(islice((text for text in corpus if isinstance(text, Document)), SAMPLE_PARAGRAPH_COUNT))
        sentences = parser.build("cpu").parse_documents(paragraphs)
        _write_dataset(sentences, GenerationConfig(count=SAMPLE_QUESTION_COUNT, distractors="any"), directory)

    key = compute_fingerprint([parser.get_identity(), parser_fingerprint])
    return build_cache_directory(cache_directory / "sample" / f"questions-{key}", write_sample_dataset)


def _write_dataset(all_sentences: Iterable[Sentence], config: GenerationConfig, directory: Path) -> None:
    sentences = list(islice(all_sentences, SENTENCES_READ_PER_QUESTION * config.count))
    generated = _generate_questions(sentences, config)
    held_out_matcher = PhraseMatcher(entry.phrase for entry in generated if entry.split != "train")

    # A sentence that quotes a held-out sentence gives no questions.
    entry_indices, phrase_indices = held_out_matcher.find_matches(
        _build_word_array(entry.phrase for entry in generated)
    )
    quoting_indices = {
        entry_index
        for entry_index, phrase_index in zip(entry_indices.tolist(), phrase_indices.tolist(), strict=True)
        if held_out_matcher.phrases[phrase_index] != generated[entry_index].phrase
    }
    splits: dict[str, list[dict[str, Any]]] = {"train": [], "dev": [], "test": []}
    for index, entry in enumerate(generated):
        if index not in quoting_indices:
            splits[entry.split] += entry.records
    if not all(splits.values()):
        raise UserError(
            f"The {len(generated)} sentences that are usable for questions have too few words tagged "
            f"{', '.join(config.classes or WORD_CLASSES)}. Parse more prose."
        )
    for split, records in splits.items():
        write_json_lines(directory / f"{split}.jsonl", records)

    held_out_indices, _ = held_out_matcher.find_matches(_build_word_array(sentence.words for sentence in sentences))
    retained_indices = np.setdiff1d(np.arange(len(sentences)), held_out_indices)
    text_shards = ShardDirectory(directory / "text")
    write_shard(text_shards.get_shard_path(0), [sentences[index] for index in retained_indices])
    text_shards.write_final_manifest(1, {"identity": {}})
    counts = ", ".join(f"{len(records):,} {split}" for split, records in splits.items())
    log.info(f"Generated {counts} questions.")


def _generate_questions(sentences: Sequence[Sentence], config: GenerationConfig) -> list[_SentenceQuestions]:
    """Assign distinct sentences to splits in random order, until they give `config.count` questions."""
    candidates = list(filter(is_usable, sentences))
    phrases = normalize_phrases(_build_word_array(sentence.words for sentence in candidates))
    usable_sentences = dict(zip(phrases, candidates, strict=True))
    classes = config.classes or WORD_CLASSES
    generator = QuestionGenerator(list(usable_sentences.values()), config.seed, config.distractors, classes)

    def get_shuffle_key(phrase: Phrase) -> str:
        text, _ = usable_sentences[phrase].reconstruct_text()
        return compute_fingerprint([config.seed, text])

    generated = []
    question_count = 0
    splits_by_question: dict[str, str] = {}  # Two sentences that differ only in the blanked word give one question.
    for index, phrase in enumerate(sorted(usable_sentences, key=get_shuffle_key)):
        if question_count >= config.count:
            break
        split = SPLIT_CYCLE[index % len(SPLIT_CYCLE)]
        records = [
            record
            for record in generator.generate_questions(usable_sentences[phrase])
            if splits_by_question.setdefault(fold_text(record["question"]), split) == split
        ]
        generated.append(_SentenceQuestions(phrase, split, records))
        question_count += len(records)
    return generated


def _build_word_array(word_lists: Iterable[Sequence[str]]) -> pa.Array:
    return pa.array([[normalize_text(word) for word in words] for words in word_lists], pa.list_(pa.string()))
