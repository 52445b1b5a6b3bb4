"""Parses a unit into a shard: the worker, and the driver-side jobs that retry it and isolate failures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

from distsyn.data.corpus.counts import ReadCounts, get_position
from distsyn.data.corpus.documents import EMPTY_DOCUMENT_REASON
from distsyn.data.corpus.units import UnitContent
from distsyn.data.pretraining.text_source import Texts, split_into_sentences
from distsyn.distributed.workers.retries import call_function, try_call, try_call_with_retry
from distsyn.errors import UserError
from distsyn.parsers.base import CalibrationResult, ParserConfig
from distsyn.parsers.corpus_language import reject_foreign_texts
from distsyn.parsers.shard_task import ShardTask
from distsyn.sentence import Rejection, Sentence
from distsyn.storage.formats.shards import ShardDiagnostics, write_shard
from parsing_workers.actor import WorkerCall
from parsing_workers.pool import Job, WorkerDied

GOLD_TREE_CONFIDENCE = 1.0
MAX_FAILING_PARAGRAPHS = 5  # With more than this many in one shard, the text is not the cause.
_MEMORY_ERROR_NAMES = (WorkerDied.__name__, MemoryError.__name__, "OutOfMemoryError")


class ShardWorker:
    """Holds a parser in a Ray actor.

    Args:
        config: The parser to build.
        sentence_per_paragraph: Whether each paragraph is known to be one sentence.
        device: A torch device name.
    """

    def __init__(self, config: ParserConfig, sentence_per_paragraph: bool, device: str) -> None:
        self.parser = config.build(device)
        self.sentence_per_paragraph = sentence_per_paragraph
        self.requires_english = config.requires_english()

    def calibrate_parser(self, texts: Texts) -> CalibrationResult:
        sentences = self._tokenize_texts(texts, ShardDiagnostics([], []))
        return self.parser.calibrate_backend([sentence for sentence in sentences if not sentence.heads])

    def parse_unit(self, task: ShardTask, calibration: CalibrationResult) -> ReadCounts:
        """Read, parse and write the shard of `task`. `calibration` is the result of `calibrate_parser`."""
        return self.parse_content(task, calibration, task.read_content(), [])

    def parse_content(
        self, task: ShardTask, calibration: CalibrationResult, content: UnitContent, rejections: Sequence[Rejection]
    ) -> ReadCounts:
        """Like `parse_unit`, for a caller that has read `content` and excluded the paragraphs in `rejections`."""
        diagnostics = ShardDiagnostics(list(rejections), [])
        task.write_shard(content, self._parse_texts(content.texts, calibration, diagnostics), diagnostics)
        return content.counts

    def parse_to_shard(self, texts: Texts, calibration: CalibrationResult, path: Path | None) -> None:
        """Parse `texts` into a shard, for a trial. If `path` is None, only test whether parsing succeeds."""
        diagnostics = ShardDiagnostics([], [])
        sentences = self._parse_texts(texts, calibration, diagnostics)
        if path:
            write_shard(path, sentences, diagnostics)

    def _parse_texts(
        self, texts: Texts, calibration: CalibrationResult, diagnostics: ShardDiagnostics
    ) -> list[Sentence]:
        """Parse paragraphs and treebank sentences. A sentence that has a tree keeps it."""
        sentences = self._tokenize_texts(texts, diagnostics)
        for sentence in sentences:
            if sentence.heads:
                sentence.confidence = GOLD_TREE_CONFIDENCE
        self.parser.apply_calibration(calibration)
        self.parser.annotate([sentence for sentence in sentences if not sentence.heads])
        return sentences

    def _tokenize_texts(self, texts: Texts, diagnostics: ShardDiagnostics) -> list[Sentence]:
        if self.requires_english:
            texts = reject_foreign_texts(texts, diagnostics.rejected)
        shard_sentences = []
        for text, sentences in zip(texts, split_into_sentences(texts, self.parser.tokenize), strict=True):
            if not sentences:
                diagnostics.rejected.append(Rejection(*get_position(text), EMPTY_DOCUMENT_REASON))
            elif self.sentence_per_paragraph:
                sentences = [Sentence.concatenate_sentences(sentences)]
            for sentence in sentences:
                sentence.doc_id = get_position(text)[0]  # A plugin parser need not set it.
                parts = [sentence] if sentence.heads else sentence.split_by_length(self.parser.max_words)
                shard_sentences += parts
                if len(parts) > 1:
                    reason = f"a sentence of {len(sentence):,} words, parsed in {len(parts)} parts"
                    diagnostics.split.append(Rejection(*get_position(sentence), reason))
        return shard_sentences


def _format_failure(error: str) -> str:
    """Return `error` as a sentence, with advice about memory only if that is a plausible cause."""
    message = f"{error.rstrip('.')}."
    if error.startswith(_MEMORY_ERROR_NAMES):
        message += " The job is probably out of memory: allocate more, or lower workers."
    return message


def create_calibration_job(texts: Texts) -> Job[CalibrationResult]:
    """Load the parser in a worker, and calibrate it on `texts`."""

    def build_call(batch: Texts, rejections: Sequence[Rejection] = ()) -> WorkerCall:
        return methodcaller(ShardWorker.calibrate_parser.__name__, batch)

    outcome = yield from try_call_with_retry(build_call([]))
    if outcome.error:
        raise UserError(f"A worker cannot load the parser: {_format_failure(outcome.error)}")
    return (yield from _call_without_failing_texts(build_call, build_call, texts))


def create_shard_job(task: ShardTask, calibration: CalibrationResult) -> Job[ReadCounts]:
    """Write the shard of `task`. Its text comes to the driver only after a failure, to isolate the cause."""
    outcome = yield from try_call(methodcaller(ShardWorker.parse_unit.__name__, task, calibration))
    if not outcome.error:
        return outcome.result
    content = yield from call_function(task.read_content, f"Reading the input of {task.path}")

    def build_call(texts: Texts, rejections: Sequence[Rejection]) -> WorkerCall:
        remaining_content = replace(content, texts=list(texts))
        return methodcaller(ShardWorker.parse_content.__name__, task, calibration, remaining_content, rejections)

    def build_trial_call(texts: Texts) -> WorkerCall:
        return methodcaller(ShardWorker.parse_to_shard.__name__, texts, calibration, None)

    return (yield from _call_without_failing_texts(build_call, build_trial_call, content.texts))


def _call_without_failing_texts(
    build_call: Callable[[Texts, list[Rejection]], WorkerCall],
    build_trial_call: Callable[[Texts], WorkerCall],
    texts: Texts,
) -> Job[Any]:
    """Retry a call on `texts`, each time rejecting a paragraph that fails on its own, until it succeeds."""
    remaining_texts = list(texts)
    rejections: list[Rejection] = []
    while True:
        outcome = yield from try_call_with_retry(build_call(remaining_texts, rejections))
        if not outcome.error:
            return outcome.result
        paragraph_error = None
        if remaining_texts and len(rejections) < MAX_FAILING_PARAGRAPHS:
            index = yield from _bisect_failure(build_trial_call, remaining_texts)
            failing_text = remaining_texts.pop(index)
            _, paragraph_error = yield from try_call_with_retry(build_trial_call([failing_text]))
        if not paragraph_error:
            location = f" in the shard that starts in {get_position(texts[0])[0]}" if texts else ""
            raise UserError(
                f"Parsing fails repeatedly{location}, and no single paragraph is the cause: "
                f"{_format_failure(outcome.error)} Finished shards are kept."
            )
        rejections.append(Rejection(*get_position(failing_text), f"parsing it failed twice: {paragraph_error}"))


def _bisect_failure(build_trial_call: Callable[[Texts], WorkerCall], texts: Texts) -> Job[int]:
    """Return the index of the first text that fails, assuming that one does."""
    start_index = 0
    stop_index = len(texts)
    while stop_index - start_index > 1:
        middle_index = (start_index + stop_index) // 2
        outcome = yield from try_call(build_trial_call(texts[start_index:middle_index]))
        if outcome.error:
            stop_index = middle_index
        else:
            start_index = middle_index
    return start_index
