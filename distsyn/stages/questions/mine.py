"""`distsyn questions mine`: collects corpus sentences that contain a model's wrong answers, for BERT-finetune."""

import random
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from distsyn.config.base import Config, ResolvedPath
from distsyn.console import log, track_progress
from distsyn.data.corpus.phrases import Phrase, PhraseMatcher, normalize_phrase
from distsyn.distributed.signals import StopRequested
from distsyn.distributed.workers.driver import RayDriver, RayWorkerConfig
from distsyn.errors import UserError
from distsyn.inference.predictor import FinetunedPredictor
from distsyn.sentence import Passage, Sentence
from distsyn.stages.base import Stage
from distsyn.stages.finetune import load_run_inputs
from distsyn.stages.questions.phrase_search import PhraseSearcher, SentenceSelector
from distsyn.stages.worker_calls import map_calls
from distsyn.storage.atomic import create_output_directory
from distsyn.storage.formats.shards import ShardDirectory
from distsyn.storage.json_files import write_json_lines
from distsyn.storage.output_paths import check_output_path
from distsyn.tasks import CompletionTask
from parsing_workers.pool import InProcessPool, Pool

CONTENT_TAGS = {"ADJ", "ADV", "NOUN", "PROPN", "VERB"}
MAX_PHRASE_WORDS = 4
LEAK_NGRAM_WORDS = 8
MIN_LEAK_SENTENCE_WORDS = 4
MAX_IN_PROCESS_BYTES = (
    200_000_000  # One process searches this many bytes of shards in the time that Ray takes to start.
)


class QuestionsMineConfig(Config):
    """The settings of `distsyn questions mine`."""

    run: ResolvedPath = Field(description="A finished fine-tuning run of the completion task.")
    shards: ResolvedPath = Field(description="The parsed corpus to search.")
    errors: Literal["dev", "train"] = Field("dev", description="The split whose prediction errors give the phrases.")
    megabytes: NonNegativeFloat = Field(1600, description="The largest amount of text to collect.")
    workers: PositiveInt | None = Field(None, description="Number of Ray workers. The default is one per core.")
    overrides: tuple[str, ...] = Field((), description="KEY=VALUE settings for prediction with the run's model.")


class _Collection(NamedTuple):
    shard_count: int
    sentence_counts: np.ndarray  # For each phrase.


class MineTextStage(Stage[QuestionsMineConfig]):
    """Writes shards of the collected sentences, and `phrases.jsonl` with each phrase's sentence count."""

    config_class = QuestionsMineConfig

    def list_inputs(self, config: QuestionsMineConfig) -> list[Path]:
        return [config.run, config.shards]

    def validate_config(self, config: QuestionsMineConfig, output_directory: Path) -> None:
        check_output_path(output_directory, {"SHARDS": config.shards})
        ShardDirectory(config.shards).list_shard_paths()

    def run(self, config: QuestionsMineConfig, output_directory: Path) -> None:
        self.validate_config(config, output_directory)
        with create_output_directory(output_directory) as directory:
            searcher = _build_searcher(config)
            phrases = searcher.targets.phrases
            output_shards = ShardDirectory(directory)
            with _open_pool(config, searcher, directory) as pool:
                shard_count, sentence_counts = _collect_sentences(config, pool, len(phrases), output_shards)
            if not shard_count:
                raise UserError(
                    f"{config.shards} has no sentence that contains one of the {len(phrases):,} phrases and fits in "
                    f"--megabytes {config.megabytes:g}. Parse more text, or raise --megabytes."
                )
            manifest = output_shards.write_final_manifest(shard_count, {"identity": {}})
            phrase_records = (
                {"phrase": " ".join(phrase), "sentences": int(sentence_count)}
                for phrase, sentence_count in zip(phrases, sentence_counts, strict=True)
            )
            write_json_lines(directory / "phrases.jsonl", phrase_records)
        log.info(
            f"{output_directory} has {manifest['sentences']:,} sentences, with {np.count_nonzero(sentence_counts):,} "
            f"of {len(phrases):,} phrases."
        )


@contextmanager
def _open_pool(config: QuestionsMineConfig, searcher: PhraseSearcher, directory: Path) -> Generator[Pool]:
    if ShardDirectory(config.shards).read_manifest()["bytes"] <= MAX_IN_PROCESS_BYTES:
        yield InProcessPool(searcher)
        return
    try:
        with RayDriver(RayWorkerConfig(workers=config.workers, device="cpu"), directory) as driver:
            yield driver.create_pool(lambda device: searcher)
    except StopRequested:  # A requeued job would start from the beginning, and reach its time limit again.
        raise UserError(
            "Mining reached the job's time limit, and cannot resume. Allocate more cores or time."
        ) from None


def _build_searcher(config: QuestionsMineConfig) -> PhraseSearcher:
    predictor = FinetunedPredictor(config.run, config.overrides, cached=True)
    if not isinstance(predictor.task, CompletionTask):
        raise UserError(f"{config.run} is not a run of the completion task. Pass a run with task.kind=completion.")
    examples_by_split = load_run_inputs(config.run).examples
    if "test" not in examples_by_split:
        log.warning(f"{config.run} has no test set, so only its dev questions are excluded from the text.")

    examples = examples_by_split[config.errors]
    error_count = 0
    confused_passages = []
    for example, output in zip(examples, predictor.predict_examples(examples), strict=True):
        if output["prediction"] != example.label:
            error_count += 1
            options = (example.label, output["prediction"])
            confused_passages += [example.passages[example.options.index(option)] for option in options]
    if not error_count:
        raise UserError(f"{config.run} answers every {config.errors} question correctly, so there are no phrases.")
    log.info(f"{error_count:,} of {len(examples):,} {config.errors} questions are answered wrongly.")

    held_out_examples = [*examples_by_split["dev"], *examples_by_split.get("test", ())]
    held_out_passages = [passage for example in held_out_examples for passage in example.passages]
    confused_sentences = predictor.parser.parse_passages(confused_passages, is_single_sentence=False)
    held_out_sentences = predictor.parser.parse_passages(held_out_passages, is_single_sentence=False)
    target_phrases = (
        phrase
        for passage, sentence in zip(confused_passages, confused_sentences, strict=True)
        for phrase in _extract_option_phrases(passage, sentence)
    )
    leak_phrases = (phrase for sentence in held_out_sentences for phrase in _extract_leak_phrases(sentence))
    return PhraseSearcher(PhraseMatcher(target_phrases), PhraseMatcher(leak_phrases))


def _extract_option_phrases(passage: Passage, sentence: Sentence) -> Iterator[Phrase]:
    """Yield each blank's filler. Function words alone would match everywhere, so they include a neighbouring word."""
    for span in passage.marks[0]:
        filler = sentence.find_overlapping_words(span)
        if CONTENT_TAGS.intersection(sentence.upos[filler]):
            word_slices = [filler]
            min_words = 1
        else:
            word_slices = [slice(max(filler.start - 1, 0), filler.stop), slice(filler.start, filler.stop + 1)]
            min_words = 2
        for word_slice in word_slices:
            words = normalize_phrase(sentence.words[word_slice])
            if len(words) >= min_words:
                yield from _iter_ngrams(words, MAX_PHRASE_WORDS)


def _extract_leak_phrases(question: Sentence) -> Iterator[Phrase]:
    """Yield every n-gram of `LEAK_NGRAM_WORDS` in a parsed question, and each of its shorter sentences whole."""
    yield from _iter_ngrams(normalize_phrase(question.words), LEAK_NGRAM_WORDS)
    for _, words in groupby(question.words, lambda word: word in (".", "?", "!")):
        phrase = normalize_phrase(list(words))
        if MIN_LEAK_SENTENCE_WORDS <= len(phrase) < LEAK_NGRAM_WORDS:
            yield phrase


def _iter_ngrams(words: Phrase, length: int) -> Iterator[Phrase]:
    """Yield the n-grams of `length`, or `words` itself if it is shorter."""
    return (words[start : start + length] for start in range(max(len(words) - length, 0) + 1))


def _collect_sentences(
    config: QuestionsMineConfig, pool: Pool, phrase_count: int, output_shards: ShardDirectory
) -> _Collection:
    """Search all shards, and write the lowest-ranked sentences that fit the budget."""
    shard_paths = ShardDirectory(config.shards).list_shard_paths()
    random.Random(0).shuffle(shard_paths)  # Otherwise a common phrase gets all its sentences from the first documents.
    selector = SentenceSelector(phrase_count, int(config.megabytes * 1e6))
    search_calls = (partial(PhraseSearcher.search_shard, path=path) for path in shard_paths)
    with track_progress("Searching", len(shard_paths)) as update:
        for completed_count, matches in enumerate(map_calls(pool, search_calls, "Searching"), 1):
            selector.add_shard(matches)
            update(completed_count)

    selections = [(path, rows) for path, rows in zip(shard_paths, selector.select_rows(), strict=True) if len(rows)]
    copy_calls = (
        partial(PhraseSearcher.copy_sentences, path=path, rows=rows, output_path=output_shards.get_shard_path(index))
        for index, (path, rows) in enumerate(selections)
    )
    sentence_counts = np.zeros(phrase_count, np.int64)
    with track_progress("Collecting", len(selections)) as update:
        for completed_count, shard_counts in enumerate(map_calls(pool, copy_calls, "Collecting"), 1):
            sentence_counts += shard_counts
            update(completed_count)
    return _Collection(len(selections), sentence_counts)
