"""The interface that the CLI, Submitit jobs, pipelines and `doctor` use to operate on any stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from distsyn.config.base import Config
from distsyn.data.io.listing import list_files
from distsyn.errors import UserError
from distsyn.storage.fingerprints import INPUT_BLOCK_BYTES, compute_checksums, compute_fingerprint

STARTUP_SECONDS = 5  # Importing libraries, or starting Ray.


class CostEstimate(NamedTuple):
    """The predicted cost of running a stage on this machine."""

    seconds: float
    output_bytes: float
    file_count: int
    peak_gpu_bytes: int | None = None  # For one rank, if the stage can estimate it.


class Stage[ConfigT: Config](ABC):
    """A stateless unit of work that maps a config to an output directory.

    To add a stage, subclass this in a new module and add one `StageEntry` to `distsyn.stages.registry`. Progress that
    `run` reports through `distsyn.console.track_progress` appears in `distsyn status`.

    Attributes:
        config_class: The schema of the stage's recipe.
        can_discard_model: Whether a pipeline may set `keep=results` in the stage's config.
    """

    config_class: type[ConfigT]
    can_discard_model: ClassVar[bool] = False

    @abstractmethod
    def list_inputs(self, config: ConfigT) -> list[Path]:
        """Return the local files, directories and globs that `config` names as input, without reading them."""

    @abstractmethod
    def run(self, config: ConfigT, output_directory: Path) -> None:
        """Create or resume `output_directory`. Every rank or node of a distributed job calls this."""

    def resolve_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the canonical form of a recipe's unvalidated `values`, from which a pipeline computes its job key."""
        return values

    def fingerprint_inputs(self, config: ConfigT, excluded_directory: Path | None = None) -> dict[str, str]:
        """Return a digest of the content of each existing input, by path, omitting those in `excluded_directory`."""
        input_paths = [
            path
            for path in self.list_inputs(config)
            if not (excluded_directory and path.is_relative_to(excluded_directory))
        ]
        return fingerprint_input_paths(input_paths, getattr(config, "cache", None))

    def validate_config(self, config: ConfigT, output_directory: Path) -> None:
        """Raise the `UserError` that `run` would raise at start-up, without downloading or writing output."""
        for input_path in self.list_inputs(config):
            list_files(input_path)

    def count_saved_work(self, config: ConfigT, output_directory: Path) -> int:
        """Return a counter that increases whenever `run` saves resumable work. Requeueing stops if it stalls."""
        return 0

    def estimate_cost(self, config: ConfigT) -> CostEstimate | None:
        """Predict the cost of `run` from a short trial, or return None if the stage has no estimate."""
        return None


def fingerprint_input_paths(input_paths: Iterable[Path], cache_directory: Path | None) -> dict[str, str]:
    """Return a digest of the content of each file, directory or glob, by path. Missing inputs are omitted.

    Args:
        input_paths: The inputs.
        cache_directory: Where checksums of large files are cached, so that an unchanged file is read only once.
    """
    fingerprints = {}
    for input_path in input_paths:
        with suppress(UserError, OSError):
            # In blocks, as a stage's workers hash a corpus, so that their cached checksums are found.
            checksums = compute_checksums(list_files(input_path), cache_directory, INPUT_BLOCK_BYTES)
            fingerprints[str(input_path)] = compute_fingerprint(checksums)
    return fingerprints


def measure_directory_size(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
