"""`distsyn parse`: dependency-parses a corpus into triple shards, on Ray actors."""

import math
import time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt, field_validator

from distsyn.config.base import OPERATIONAL, CacheDirectory, ResolvedPath
from distsyn.console import log
from distsyn.data.corpus.documents import TextConfig
from distsyn.data.corpus.reader import Corpus, MaxRejected, batch_by_characters, count_characters
from distsyn.data.corpus.sample import ensure_sample_text
from distsyn.distributed import hardware, slurm_job
from distsyn.distributed.rank_environment import get_rank_info
from distsyn.distributed.workers.driver import LazyPool, RayDriver, RayWorkerConfig, run_worker_node
from distsyn.distributed.workers.units import hash_blocks_on_workers
from distsyn.errors import UserError
from distsyn.parsers import ParserChoice
from distsyn.parsers.corpus_language import require_english_corpus
from distsyn.parsers.shard_worker import ShardWorker
from distsyn.parsers.versions import restore_segmenter_version
from distsyn.stages.base import STARTUP_SECONDS, CostEstimate, Stage, measure_directory_size
from distsyn.stages.parse_attempt import ParseAttempt
from distsyn.storage.atomic import create_temporary_directory
from distsyn.storage.fingerprints import (
    INPUT_BLOCK_BYTES,
    BlockHasher,
    check_identity,
    compute_checksums,
    compute_fingerprint,
    hash_blocks,
)
from distsyn.storage.formats.shards import ShardDirectory
from distsyn.storage.output_paths import check_output_path
from distsyn.train.throughput import measure_seconds
from parsing_workers.pool import ActorPool

# A cost estimate reads the start of the corpus, and parses a few batches of it.
TRIAL_READ_CHARS = 20_000_000
TRIAL_BATCH_CHARS = 250_000
TRIAL_BATCH_COUNT = 3
# What release 0.1.0 did, for the settings that its manifests lack.
_LEGACY_IDENTITY = {"deduplicate": "none", "metadata": []}


class ParseConfig(RayWorkerConfig):
    # Operational, because the identity has the fingerprint of the files and not their paths.
    inputs: Annotated[tuple[ResolvedPath, ...] | None, OPERATIONAL] = Field(
        None, description="Files, directories, archives or globs to parse. If unset, a built-in sample text."
    )
    text: TextConfig = Field(default_factory=TextConfig, description="How the input files are read.")
    sample: float = Field(1, gt=0, le=1, description="Fraction of the text to parse, as a fixed random sample.")
    deduplicate: Literal["none", "exact", "near"] = Field(
        "none",
        description="Remove each document that has the same text as an earlier one (exact), or about 80% or more of "
        "the same word 5-grams (near).",
    )
    id_field: str = Field("id", description="JSON key or table column that is copied to the shards' record_id column.")
    metadata: tuple[str, ...] = Field(
        (), description="JSON keys or table columns that are copied, as text, to the shards' metadata column."
    )
    parser: ParserChoice
    shard_chars: PositiveInt | None = Field(
        None,
        description="Approximate characters of text in each shard. By default 40,000 to 2,000,000, by input size.",
    )
    max_rejected: MaxRejected
    cache: CacheDirectory

    @field_validator("inputs")
    @classmethod
    def _reject_empty_inputs(cls, inputs: tuple[Path, ...] | None) -> tuple[Path, ...] | None:
        if inputs == ():
            raise ValueError("the list is empty. Name the files to parse, or remove the key to parse sample text")
        return inputs

    @field_validator("metadata", mode="before")
    @classmethod
    def _split_metadata_names(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("metadata")
    @classmethod
    def _remove_repeated_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    def open_corpus(self) -> Corpus:
        corpus = Corpus(self.inputs or [ensure_sample_text(self.cache)], self.text, self.sample, self.max_rejected)
        corpus.options = corpus.options._replace(record_fields=(self.id_field, *self.metadata))
        return corpus

    def get_shard_chars(self, corpus: Corpus) -> int:
        """Return the shard size: small enough for many workers, and large enough for a cluster's file quota.

        It does not depend on `workers`, so that a job can resume with another allocation.
        """
        input_bytes = int(corpus.total_bytes * self.sample)
        return self.shard_chars or max(40_000, min(input_bytes // 32, 250_000), min(input_bytes // 1000, 2_000_000))

    def get_worker_memory_mb(self) -> int:
        return self.parser.worker_memory_mb

    def get_worker_factory(self) -> partial[ShardWorker]:
        """Return a picklable function from a device name to a worker."""
        return partial(ShardWorker, self.parser.with_resolved_paths(), self.text.layout == "sentence_per_line")


class ParseStage(Stage[ParseConfig]):
    config_class = ParseConfig

    def list_inputs(self, config: ParseConfig) -> list[Path]:
        model_path = getattr(config.parser, "model", None)
        return [*(config.inputs or ()), *([model_path] if isinstance(model_path, Path) else [])]

    def validate_config(self, config: ParseConfig, output_directory: Path) -> None:
        check_output_path(output_directory, {"inputs": config.inputs})
        parse = _ValidatedParse(config, ShardDirectory(output_directory), download=False)
        if parse.stored_identity is not None:
            parse.identify_inputs(hash_blocks)

    def run(self, config: ParseConfig, output_directory: Path) -> None:
        check_output_path(output_directory, {"inputs": config.inputs})
        if get_rank_info().rank:
            run_worker_node(config, output_directory)
            return
        shards = ShardDirectory(output_directory)
        with RayDriver(config, output_directory) as driver:  # Leaving it releases the other nodes, on errors too.
            parse = _ValidatedParse(config, shards, download=not slurm_job.is_inside_job())

            def create_pool() -> ActorPool:
                pool = driver.create_pool(parse.config.get_worker_factory())
                log.info(f"Parsing with {config.parser.kind} on {pool.worker_count} workers.")
                return pool

            pool = LazyPool(create_pool)
            block_hasher = partial(hash_blocks_on_workers, pool.get_pool)
            identity = parse.identify_inputs(block_hasher)
            if shards.is_complete():
                log.info(f"{output_directory} is already parsed.")
                return
            with shards.hold_lock():
                driver.remove_stale_rendezvous()
                attempt = ParseAttempt(parse.config, parse.corpus, shards, identity)
                attempt.write_shards(pool)
                if parse.fingerprint_inputs(block_hasher) != identity["inputs"]:
                    raise UserError(
                        f"The input changed while it was parsed. Delete {output_directory}, and run the command again."
                    )
                attempt.finalize_directory()

    def count_saved_work(self, config: ParseConfig, output_directory: Path) -> int:
        return len(ShardDirectory(output_directory).list_written_shards())

    def estimate_cost(self, config: ParseConfig) -> CostEstimate:
        corpus = config.open_corpus()
        device = "cuda" if hardware.count_gpus(config.device) else "cpu"
        shard_chars = config.get_shard_chars(corpus)
        batch_chars = min(shard_chars, TRIAL_BATCH_CHARS)
        batches = list(islice(batch_by_characters(corpus, batch_chars), TRIAL_READ_CHARS // batch_chars))
        # Extrapolated from the bytes on disk, which may be compressed.
        total_chars = sum(map(count_characters, chain(*batches))) * corpus.total_bytes / corpus.bytes_read
        trial_batches = batches[:: math.ceil(len(batches) / TRIAL_BATCH_COUNT)]
        scale = total_chars / sum(map(count_characters, chain(*trial_batches)))

        hardware.limit_onednn_cache()
        load_start_time = time.perf_counter()
        worker = config.get_worker_factory()(device)
        calibration = worker.calibrate_parser(batches[0][:20])
        load_seconds = time.perf_counter() - load_start_time
        with create_temporary_directory() as directory:

            def parse_trial_batches() -> None:
                for index, batch in enumerate(trial_batches):
                    worker.parse_to_shard(batch, calibration, ShardDirectory(directory).get_shard_path(index))

            cpu_start_time = time.process_time()
            trial_seconds = measure_seconds(parse_trial_batches, torch.device(device))
            if device == "cpu":
                trial_seconds = (time.process_time() - cpu_start_time) / (config.workers or hardware.count_cores())
            return CostEstimate(
                seconds=STARTUP_SECONDS + load_seconds + trial_seconds * scale,
                output_bytes=measure_directory_size(directory) * scale,
                file_count=math.ceil(total_chars / shard_chars) + 4,  # With the manifest, the config and two logs.
            )


class _ValidatedParse:
    """A parse that can run, as far as that shows without hashing the input. Otherwise, it raises `UserError`.

    Attributes:
        config: The settings, with the segmenter that wrote any existing shards.
        corpus: The input, read as it was for any existing shards.
        stored_identity: The identity of the existing shards, if there are any.
    """

    def __init__(self, config: ParseConfig, shards: ShardDirectory, download: bool) -> None:
        shards.check_writable()
        corpus = config.open_corpus()
        check_output_path(shards.path, {"inputs": corpus.files})  # A glob or a link may lead into the output directory.
        self.stored_identity: dict[str, Any] | None = None
        if shards.has_shards():
            manifest = shards.read_manifest()
            self.stored_identity = _LEGACY_IDENTITY | manifest.get("identity", {})
            parser = restore_segmenter_version(config.parser, self.stored_identity.get("parser.model"))
            config = config.model_copy(update={"parser": parser})
            if not manifest.get("segmented"):
                corpus.options = corpus.options._replace(is_segmented=False, record_fields=())
        else:
            _validate_corpus_start(config, corpus)
        self.config = config
        self.corpus = corpus
        self.shards = shards
        self.parser_identity = {
            "parser.model": config.parser.fetch(download),
            "parser.check_language": config.parser.check_language,  # Here it decides which text is parsed.
        }

    def fingerprint_inputs(self, block_hasher: BlockHasher) -> str:
        corpus = self.corpus
        block_bytes = INPUT_BLOCK_BYTES if corpus.options.is_segmented else None  # Release 0.1.0 hashed whole files.
        checksums = compute_checksums(corpus.files, self.config.cache, block_bytes, block_hasher)
        relative_paths = [path.relative_to(corpus.root) for path in corpus.files]
        return compute_fingerprint([relative_paths, compute_fingerprint(checksums)])

    def identify_inputs(self, block_hasher: BlockHasher) -> dict[str, Any]:
        """Return the values that determine the shards. Raises `UserError` if the existing shards have others."""
        identity = self.config.get_identity() | self.parser_identity | {"inputs": self.fingerprint_inputs(block_hasher)}
        check_identity(self.shards.path, self.stored_identity or {}, identity)
        return identity


def _validate_corpus_start(config: ParseConfig, corpus: Corpus) -> None:
    if next(iter(corpus), None) is None:
        corpus.validate_rejection_rate()
        raise UserError("The input holds no words." if config.sample == 1 else "The sample is empty. Raise `sample`.")
    if config.parser.requires_english():
        require_english_corpus(corpus, str(corpus.files[0] if len(corpus.files) == 1 else corpus.root))
