"""The token cache: a tokenized corpus as one memory-mapped array, with the offsets of its documents and blocks."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distsyn.errors import UserError
from distsyn.storage.atomic import delete_files, write_atomically
from distsyn.storage.formats.base import DirectoryFormat

OFFSET_DTYPE = np.dtype("<i8")
_FINGERPRINT_DIGITS = 16


class TokenArrays(NamedTuple):
    """Tokenized text. The field names are also the stored arrays' names."""

    tokens: np.ndarray  # Records with an `id` field.
    documents: np.ndarray  # The offset in `tokens` at which each document starts.
    blocks: np.ndarray  # The offset at which each block, a few paragraphs of one document, starts.


class TokenParts:
    """The tokenized chunks of one corpus. They survive an interruption, and are deleted once they are concatenated."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get_part_path(self, index: int) -> Path:
        """Return the path of part `index`, which need not exist."""
        return self.path / f"{index:06d}.npz"

    def list_part_paths(self) -> list[Path]:
        """List the parts that have been written."""
        return sorted(self.path.glob("[0-9]*.npz"))

    def delete_parts(self) -> None:
        """Delete the parts and their directory."""
        delete_files(self.path, [path.name for path in self.list_part_paths()])


def write_part(path: Path, arrays: TokenArrays) -> None:
    """Write one part atomically. Its offsets are relative to its first token."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, tokens=arrays.tokens, documents=arrays.documents, blocks=arrays.blocks)


def fingerprint_parts(part_paths: Iterable[Path]) -> str:
    """Return the fingerprint that a cache written from these parts would have."""
    digest = hashlib.sha256()
    for arrays in _read_parts(part_paths):
        for array in arrays:
            digest.update(array.tobytes())
    return digest.hexdigest()[:_FINGERPRINT_DIGITS]


def _read_parts(part_paths: Iterable[Path]) -> Iterator[TokenArrays]:
    """Yield each part, with its offsets relative to the first token of the first part."""
    token_count = 0
    for path in part_paths:
        with np.load(path) as part:
            arrays = TokenArrays(part["tokens"], part["documents"] + token_count, part["blocks"] + token_count)
        token_count += len(arrays.tokens)
        yield arrays


class TokenCache(DirectoryFormat):
    """One tokenized corpus. Each field of `TokenArrays` is a raw binary file, whose length is in the manifest."""

    format_name = "tokens"
    format_version = 2
    manifest_name = "manifest.json"
    manifest_schema: ClassVar[Mapping[str, type]] = {
        "dtype": list,
        "fingerprint": str,
        **dict.fromkeys(TokenArrays._fields, int),
    }
    reserved_names = tuple(f"{name}.bin" for name in TokenArrays._fields)

    def concatenate_parts(self, part_paths: Iterable[Path], source_path: Path) -> None:
        """Write the cache into its existing directory, from the parts of the corpus at `source_path`."""
        digest = hashlib.sha256()
        lengths = dict.fromkeys(TokenArrays._fields, 0)
        token_dtype = np.dtype([])
        with ExitStack() as exit_stack:
            files = {name: exit_stack.enter_context(self._get_array_path(name).open("wb")) for name in lengths}
            for arrays in _read_parts(part_paths):
                for name, array in arrays._asdict().items():
                    content = array.tobytes()
                    files[name].write(content)
                    digest.update(content)
                    lengths[name] += len(array)
                token_dtype = arrays.tokens.dtype
        if not lengths["tokens"]:
            raise UserError(f"{source_path} holds no text.")
        fingerprint = digest.hexdigest()[:_FINGERPRINT_DIGITS]
        self.write_manifest(
            {"source": str(source_path), "dtype": token_dtype.descr, **lengths, "fingerprint": fingerprint}
        )

    @property
    def fingerprint(self) -> str:
        """A digest of the arrays, which identifies a run's data."""
        return self._manifest["fingerprint"]

    @cached_property
    def tokens(self) -> np.ndarray:
        return self._map_array("tokens", np.dtype([tuple(field) for field in self._manifest["dtype"]]))

    @cached_property
    def documents(self) -> np.ndarray:
        return self._map_array("documents", OFFSET_DTYPE)

    @cached_property
    def blocks(self) -> np.ndarray:
        return self._map_array("blocks", OFFSET_DTYPE)

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        try:
            return self.read_manifest()
        except UserError as error:
            raise self._build_damage_error(self.manifest_path) from error

    def _get_array_path(self, name: str) -> Path:
        return self.path / f"{name}.bin"

    def _map_array(self, name: str, dtype: np.dtype) -> np.ndarray:
        path = self._get_array_path(name)
        if not path.is_file() or path.stat().st_size != self._manifest[name] * dtype.itemsize:
            raise self._build_damage_error(path)
        return np.memmap(path, dtype, mode="r")

    def _build_damage_error(self, path: Path) -> UserError:
        return UserError(f"{path} is missing or damaged. Delete {self.path} to have the token cache rebuilt.")
