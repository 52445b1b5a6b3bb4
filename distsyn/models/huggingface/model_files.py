"""The files of a Hugging Face model directory: which they are, their fingerprints, and which one is damaged."""

from pathlib import Path
from typing import Any

from safetensors import safe_open

from distsyn.errors import UserError
from distsyn.storage.fingerprints import fingerprint_files
from distsyn.storage.json_files import read_json

CONFIG_NAME = "config.json"
WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")  # In order of preference.
_TOKENIZER_PATTERNS = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*",
    "merges.txt",
    "*.model",
)
_MAX_POINTER_BYTES = 1024  # A Git LFS pointer has three short lines.


def list_weight_files(directory: Path) -> list[Path]:
    """List the weight files that Transformers would load from `directory`."""
    for pattern in WEIGHT_PATTERNS:
        if paths := sorted(directory.glob(pattern)):
            return paths
    return []


def list_tokenizer_files(directory: Path) -> list[Path]:
    """List the vocabulary and tokenizer configuration files in `directory`."""
    return sorted({path for pattern in _TOKENIZER_PATTERNS for path in directory.glob(pattern) if path.is_file()})


def fingerprint_model(directory: Path, with_weights: bool = True) -> str:
    """Fingerprint a model's configuration, vocabulary and weights.

    Runs and models store this value, so the list of files is fixed. `fingerprint_tokenizer` covers the others.

    Args:
        directory: A model directory.
        with_weights: False where only the tokenizer is used.
    """
    paths = [directory / name for name in (CONFIG_NAME, "tokenizer.json", "vocab.txt")]
    weight_paths = list_weight_files(directory) if with_weights else []
    return fingerprint_files([*filter(Path.is_file, paths), *weight_paths])


def fingerprint_tokenizer(directory: Path) -> str:
    """Fingerprint the content of every tokenizer file in `directory`."""
    return fingerprint_files(list_tokenizer_files(directory))


def read_json_object(path: Path) -> dict[str, Any]:
    """Read an optional configuration file. A missing file is an empty object."""
    value = read_json(path) if path.is_file() else {}
    if not isinstance(value, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object. Restore or download the file again.")
    return value


def check_not_placeholder(path: Path) -> None:
    """Raise `UserError` if `path` is a Git LFS pointer, or is empty."""
    size = path.stat().st_size
    if size == 0:
        raise UserError(f"{path} is empty. Restore or download the file again.")
    if size < _MAX_POINTER_BYTES and b"\noid sha256:" in path.read_bytes():
        raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the repository.")


def check_file_readable(path: Path) -> None:
    """Raise `UserError` if `path` cannot be parsed in the format that its suffix names."""
    check_not_placeholder(path)
    if path.suffix == ".json":
        read_json_object(path)
        return
    try:
        _parse_file(path)
    except Exception as error:  # Each parser has its own exception types, and unpickling can raise any.
        raise UserError(
            f"{path} is incomplete or damaged ({type(error).__name__}). Restore or download the file again."
        ) from error


def _parse_file(path: Path) -> None:
    if path.suffix == ".safetensors":
        safe_open(path, "np")
    elif path.suffix == ".bin":
        import torch

        torch.load(path, map_location="meta", weights_only=True)
    elif path.suffix == ".model":
        import sentencepiece

        sentencepiece.SentencePieceProcessor(str(path))
    else:
        path.read_text(encoding="utf-8")
