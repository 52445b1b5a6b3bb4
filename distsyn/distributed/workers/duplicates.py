"""Builds a `DuplicateIndex` on a pool of workers. A later attempt repeats only the calls that did not finish."""

import math
from collections import deque
from functools import partial
from itertools import product

from distsyn.console import track_progress
from distsyn.data.corpus import duplicates
from distsyn.data.corpus.duplicates import DuplicateIndex
from distsyn.data.corpus.units import Unit
from distsyn.distributed.workers.retries import call_function
from distsyn.distributed.workers.units import CorpusUnits
from distsyn.storage.atomic import write_text
from parsing_workers.pool import Job, Pool


def build_duplicate_index(index: DuplicateIndex, units: CorpusUnits, pool: Pool) -> None:
    """Find the duplicates among all `units`, unless `index` is complete."""
    marker_path = index.path / "complete"
    if not marker_path.exists():
        _write_signatures(index, units, pool)
        _compare_signatures(index, units.unit_count, pool)
        write_text(marker_path, "")
    index.delete_signatures()


def _write_signatures(index: DuplicateIndex, units: CorpusUnits, pool: Pool) -> None:
    def create_signature_job(unit: Unit) -> Job[int]:
        yield from call_function(partial(index.write_signatures, unit), f"Hashing unit {unit.unit_index}")
        return unit.input_bytes

    def has_signatures(unit_index: int) -> bool:
        return index.get_signature_path(unit_index).exists()

    hashed_bytes = 0
    with track_progress("Finding duplicates", units.corpus.total_bytes) as update_progress:
        for input_bytes in units.run_jobs(pool, create_signature_job, has_signatures, keep_spool=True):
            hashed_bytes += input_bytes
            update_progress(units.skipped_bytes + hashed_bytes, units.skipped_bytes)


def _compare_signatures(index: DuplicateIndex, unit_count: int, pool: Pool) -> None:
    merge_signatures = partial(index.merge_boundary_signatures, unit_count)
    (document_count,) = pool.run_jobs([call_function(merge_signatures, "Merging signatures")])
    partition_count = max(math.ceil(document_count / duplicates.PARTITION_DOCUMENTS), 1)
    comparisons = (
        partial(index.write_duplicates, unit_count, band_index, partition_index, partition_count)
        for band_index, partition_index in product(range(duplicates.BAND_COUNTS[index.kind]), range(partition_count))
        if not index.get_duplicates_path(band_index, partition_index).exists()
    )
    deque(pool.run_jobs(call_function(comparison, "Comparing signatures") for comparison in comparisons), maxlen=0)
