"""Selects the included English segmenter or that of release 0.1.0, on which that release's outputs depend."""

from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import Field

from distsyn.config.base import OPERATIONAL

LEGACY_VERSION: Final = "0.1.0"

# Operational, because an identity has the fingerprint of the segmenter's weights.
SegmenterVersion = Annotated[
    Literal["current", "0.1.0"],
    OPERATIONAL,
    Field(
        description="Which segmenter of the included English parser splits raw text. Runs, shards and models of "
        "release 0.1.0 select `0.1.0` themselves. A trained parser has only its own segmenter.",
    ),
]


def get_segmenter_directory(model_directory: Path, version: str) -> Path:
    """Return the directory with the segmenter files of `version`, for the parser in `model_directory`."""
    version_directory = model_directory / f"segmenter-{version}"
    return version_directory if version_directory.is_dir() else model_directory
