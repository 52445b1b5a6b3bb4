"""One attempt to complete a shard directory: runs a job for each missing shard, then writes the logs and manifest."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from distsyn.config.recipes import to_yaml
from distsyn.console import log, track_progress
from distsyn.data.corpus.counts import ReadCounts
from distsyn.data.corpus.duplicates import DuplicateIndex
from distsyn.data.corpus.reader import Corpus, batch_by_characters
from distsyn.data.corpus.units import Unit
from distsyn.distributed.workers.driver import LazyPool
from distsyn.distributed.workers.duplicates import build_duplicate_index
from distsyn.distributed.workers.retries import call_function
from distsyn.distributed.workers.units import CorpusUnits
from distsyn.errors import UserError
from distsyn.parsers.base import CalibrationResult
from distsyn.parsers.corpus_language import FOREIGN_LANGUAGE_REASON
from distsyn.parsers.shard_task import DUPLICATE_REASON, InputReport, ShardTask
from distsyn.parsers.shard_worker import create_calibration_job, create_shard_job
from distsyn.sentence import Rejection
from distsyn.storage.atomic import write_text
from distsyn.storage.formats.shards import ShardDiagnostics, ShardDirectory, ShardFooter
from distsyn.storage.json_files import format_json_line
from parsing_workers.pool import Job

if TYPE_CHECKING:
    from distsyn.stages.parse import ParseConfig

CALIBRATION_CHARS = 20_000


class _PrefixCounts:
    """Sums the counts of units in input order. Units with rejected text finish first, and would bias any other sum."""

    def __init__(self) -> None:
        self.counts = ReadCounts()
        self.unit_count = 0
        self.later_counts: dict[int, ReadCounts] = {}

    def add_unit(self, unit_index: int, counts: ReadCounts) -> Iterator[ReadCounts]:
        """Yield the sum of each longer prefix that this unit completes."""
        self.later_counts[unit_index] = counts
        while self.unit_count in self.later_counts:
            self.counts.add_counts(self.later_counts.pop(self.unit_count))
            self.unit_count += 1
            yield self.counts


class ParseAttempt:
    """Completes a locked shard directory, in which earlier attempts may have left shards.

    Args:
        config: The settings.
        corpus: The input.
        shards: The output.
        identity: The settings and fingerprints that determine the shards.
    """

    def __init__(self, config: ParseConfig, corpus: Corpus, shards: ShardDirectory, identity: dict[str, Any]) -> None:
        self.start_time = time.monotonic()
        self.config = config
        self.corpus = corpus
        self.shards = shards
        self.identity = identity
        self.units = CorpusUnits(corpus, config.get_shard_chars(corpus), shards.work_path / "units")
        self.duplicate_index = None
        if config.deduplicate != "none":
            self.duplicate_index = DuplicateIndex(shards.work_path, config.deduplicate)
        self.calibration: CalibrationResult | None = None
        if shards.has_shards():
            self.calibration = shards.read_manifest().get("parser_check")
        self.verified_reports: dict[int, InputReport] = {}  # For the shards of release 0.1.0, which store none.
        self.counts = ReadCounts()
        self.log_counts = Counter[str]()
        self.field_names: set[str] = set()

    def write_shards(self, pool: LazyPool) -> None:
        """Parse the missing shards."""
        shards = self.shards
        stored_fields = shards.read_manifest() if shards.has_manifest() else {}
        is_same_parse = stored_fields.get("identity") == self.identity and stored_fields.get("segmented")
        if not (shards.has_shards() or is_same_parse):
            shards.delete_work_directory()
        self._write_incomplete_manifest()
        write_text(shards.config_path, to_yaml(self.config))
        calibration = self._calibrate_parser(pool)
        if self.duplicate_index:
            build_duplicate_index(self.duplicate_index, self.units, pool)
        written_names = {path.name for path in shards.list_written_shards()}

        def is_finished(unit_index: int) -> bool:
            return self.corpus.options.is_segmented and shards.get_shard_path(unit_index).name in written_names

        def create_job(unit: Unit) -> Job[tuple[Unit, ReadCounts]]:
            task = ShardTask(unit, shards.get_shard_path(unit.unit_index), self.duplicate_index)
            if task.path.name not in written_names:
                return unit, (yield from create_shard_job(task, calibration))
            report = yield from call_function(task.verify_shard, f"Verifying {task.path}")
            self.verified_reports[unit.unit_index] = report
            return unit, report.counts

        prefix_counts = _PrefixCounts()
        parsed_bytes = 0
        with track_progress("Parsing", self.corpus.total_bytes) as update_progress:
            for unit, unit_counts in self.units.run_jobs(pool, create_job, is_finished):
                parsed_bytes += unit.input_bytes
                update_progress(self.units.skipped_bytes + parsed_bytes, self.units.skipped_bytes)
                for counts in prefix_counts.add_unit(unit.unit_index, unit_counts):
                    counts.stop_if_mostly_rejected(self.corpus.total_bytes, self.config.max_rejected)

    def _calibrate_parser(self, pool: LazyPool) -> CalibrationResult:
        calibration = self.calibration
        if calibration is None:
            pool.get_pool().start_actors(1 + self.corpus.total_bytes // self.units.unit_chars)
            texts = next(batch_by_characters(self.corpus, min(CALIBRATION_CHARS, self.units.unit_chars)))
            (calibration,) = pool.run_jobs([create_calibration_job(texts)])
            self.calibration = calibration
            self._write_incomplete_manifest()
        if "summary" in calibration:
            log.info(calibration["summary"])
        return calibration

    def _get_manifest_fields(self) -> dict[str, Any]:
        return {
            "identity": self.identity,
            "parser_check": self.calibration,
            "segmented": self.corpus.options.is_segmented,
        }

    def _write_incomplete_manifest(self) -> None:
        self.shards.write_manifest({"complete": False, **self._get_manifest_fields()})

    def finalize_directory(self) -> None:
        """Write the logs and the final manifest, from the footers of all shards."""
        shards = self.shards
        footers = list(self._write_logs())
        try:
            self.counts.validate_rejection_rate(self.corpus.total_bytes, self.config.max_rejected)
        except UserError as error:
            raise UserError(f"{error} All are listed in {shards.rejected_path}. The shards are kept.") from None
        fields = self._get_manifest_fields() | {
            name: self.log_counts[name] for name in ("rejected", "split", "duplicates")
        }
        self.units.delete_spools()
        manifest = shards.write_final_manifest(len(footers), fields, self.counts.document_count, footers)
        self._log_summary(manifest)

    def _write_logs(self) -> Iterator[ShardFooter]:
        """Copy each footer's rejections and split sentences to the logs, count them, and yield the rest of it."""
        with (
            self.shards.rejected_path.open("w", encoding="utf-8") as rejected_file,
            self.shards.split_path.open("w", encoding="utf-8") as split_file,
        ):
            for index, footer in enumerate(self.shards.iter_footers(self.units.unit_count)):
                if not (footer.input_report or index in self.verified_reports):
                    path = self.shards.get_shard_path(index)
                    raise UserError(f"This parse did not write {path}. Delete it, and run the command again.")
                report = self.verified_reports.get(index) or InputReport.from_json(footer.input_report)
                self.counts.add_counts(report.counts)
                self.field_names.update(report.field_names)
                for rejection in report.rejections:
                    self.log_counts["duplicates"] += rejection.reason.startswith(DUPLICATE_REASON)
                    self._write_log_line("rejected", rejected_file, rejection)
                for rejection in footer.diagnostics.rejected:
                    self._write_log_line("rejected", rejected_file, rejection)
                    if rejection.reason.startswith(FOREIGN_LANGUAGE_REASON):
                        self.log_counts["foreign"] += 1  # It is not malformed, so max_rejected ignores it.
                    else:
                        self.counts.count_rejection(rejection)
                for split_sentence in footer.diagnostics.split:
                    self._write_log_line("split", split_file, split_sentence)
                yield footer._replace(diagnostics=ShardDiagnostics([], []), input_report=None)

    def _write_log_line(self, log_name: str, log_file: IO[str], entry: Rejection) -> None:
        self.log_counts[log_name] += 1
        record = {
            "file": re.sub(r":\d+$", "", entry.id),
            "doc_id": entry.id,
            "offset": entry.offset,
            "reason": entry.reason.encode(errors="replace").decode(),
        }
        log_file.write(format_json_line(record))

    def _log_summary(self, manifest: dict[str, Any]) -> None:
        seconds = time.monotonic() - self.start_time
        log.info(
            f"{self.shards.path} holds {manifest['words']:,} words in {manifest['sentences']:,} sentences from "
            f"{manifest['parsed_documents']:,} of {manifest['documents']:,} documents ({seconds:.0f} s)."
        )
        if self.duplicate_index:
            log.info(
                f"Duplicate documents removed: {manifest['duplicates']:,}. {self.shards.rejected_path} lists them."
            )
        rejected_count = manifest["rejected"] - manifest["duplicates"]
        if rejected_count:
            foreign_count = self.log_counts["foreign"]
            foreign_note = f", of which not English: {foreign_count:,}" if foreign_count else ""
            log.warning(
                f"Rejected or empty records and paragraphs: {rejected_count:,}{foreign_note}. "
                f"{self.shards.rejected_path} lists each location and reason."
            )
        if manifest["split"]:
            log.info(
                f"Sentences split at parser.max_words={self.config.parser.max_words}: {manifest['split']:,}. "
                f"{self.shards.split_path} lists them."
            )
        for name in self.config.metadata:
            if name not in self.field_names:
                log.warning(f"No record has a value for {name!r}, so metadata.{name} is null in every row.")
