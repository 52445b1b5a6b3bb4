"""The base class of the directory formats: manifest, format version, ownership test and writer lock."""

import os
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

from distsyn.console import ProgressRecord
from distsyn.errors import UserError
from distsyn.storage.json_files import build_damaged_file_error, read_json, write_json
from distsyn.storage.locks import acquire_lock, is_lock_held
from distsyn.storage.output_paths import check_output_path
from distsyn.storage.progress import read_progress, record_progress
from distsyn.storage.temporaries import delete_stale_temporaries

LOCK_FILENAME = ".lock"
PROGRESS_FILENAME = ".distsyn-progress.json"


class DirectoryFormat:
    """A directory that distsyn writes, identified by a JSON manifest. It may also contain the user's files.

    Attributes:
        format_name: The manifest's `format` value.
        format_version: The version that is written. Every version up to this one is read.
        manifest_name: The manifest's file name.
        manifest_schema: The manifest's required keys, with their types.
        reserved_names: Glob patterns of the other entries that the format writes.
        linkable_names: The reserved entries that the user may move elsewhere and replace with symbolic links.
    """

    format_name: ClassVar[str]
    format_version: ClassVar[int]
    manifest_name: ClassVar[str]
    manifest_schema: ClassVar[Mapping[str, type]] = {}
    reserved_names: ClassVar[tuple[str, ...]] = ()
    linkable_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_path = path / self.manifest_name

    def has_manifest(self) -> bool:
        """Return whether distsyn wrote this directory in this format. If its manifest is damaged, reading raises."""
        if not self.manifest_path.is_file():
            return False
        try:
            return bool(read_json(self.manifest_path)["format"] == self.format_name)
        except UserError, KeyError, TypeError:
            # Distinguish a damaged manifest from a user's file with the same name.
            with self.manifest_path.open("rb") as file:
                is_truncated = file.read(100).startswith(f'{{\n  "format": "{self.format_name}"'.encode())
            return is_truncated or (self.path / LOCK_FILENAME).exists()

    def read_manifest(self) -> dict[str, Any]:
        """Return the fields passed to `write_manifest`. Raises UserError if they are missing, damaged or too new."""
        if not self.manifest_path.is_file():
            raise UserError(
                f"{self.path} is not a distsyn {self.format_name} directory: it has no {self.manifest_name}."
            )
        fields = read_json(self.manifest_path)
        if not isinstance(fields, dict) or fields.pop("format", None) != self.format_name:
            raise UserError(
                f"{self.path} is not a distsyn {self.format_name} directory: {self.manifest_path} does not contain "
                f'"format": "{self.format_name}".'
            )
        validate_fields(self.manifest_path, fields, {"format_version": int})
        version = fields.pop("format_version")
        if version > self.format_version:
            raise UserError(
                f"{self.manifest_path} has format version {version}, which is newer than this release's version "
                f"{self.format_version}. Upgrade distsyn."
            )
        validate_fields(self.manifest_path, fields, self.manifest_schema)
        return fields

    def write_manifest(self, fields: Mapping[str, Any]) -> None:
        """Write the manifest atomically, with the format's name and version before `fields`."""
        write_json(self.manifest_path, {"format": self.format_name, "format_version": self.format_version, **fields})

    def check_writable(self) -> None:
        """Raise UserError, naming the file, if writing here would overwrite something that distsyn did not write."""
        check_output_path(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} exists and is not a directory. Pass a different --out.")
        foreign_paths = self.find_foreign_paths()
        if foreign_paths:
            raise UserError(
                f"{foreign_paths[0]} would be overwritten, and distsyn did not write it as part of this "
                f"{self.format_name} directory. Move it, or pass a different --out."
            )

    def find_foreign_paths(self) -> list[Path]:
        """Return the entries that have one of the format's names, but that the format did not write."""
        reserved_paths = self.list_reserved_paths()
        if self.has_manifest():
            self.read_manifest()
            foreign_paths = [path for path in reserved_paths if path.is_symlink() and not self._is_linkable(path)]
        else:
            foreign_paths = reserved_paths
        lock_path = self.path / LOCK_FILENAME
        if lock_path.is_symlink() or lock_path.is_dir():
            foreign_paths.append(lock_path)
        return foreign_paths

    def list_reserved_paths(self) -> list[Path]:
        """Return the existing entries, broken symbolic links included, that have one of the format's names."""
        names = sorted(os.listdir(self.path)) if self.path.is_dir() else []  # noqa: PTH208
        patterns = (self.manifest_name, *self.reserved_names)
        return [self.path / name for pattern in patterns for name in names if fnmatchcase(name, pattern)]

    def _is_linkable(self, path: Path) -> bool:
        return path.exists() and any(fnmatchcase(path.name, pattern) for pattern in self.linkable_names)

    @contextmanager
    def hold_lock(self) -> Generator[None]:
        """Create the directory and be its only writer. Meanwhile, `track_progress` is recorded in it."""
        self.check_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.path / LOCK_FILENAME, blocking=False) as is_acquired:
            if not is_acquired:
                raise UserError(f"Another process is writing to {self.path}. Wait for it, or pass a different --out.")
            self.delete_temporaries()
            with record_progress(self.path / PROGRESS_FILENAME):
                yield

    def delete_temporaries(self) -> None:
        """Delete the incomplete files of an earlier writer that was killed. The caller holds the lock."""
        delete_stale_temporaries(self.path, (self.manifest_name, PROGRESS_FILENAME, *self.reserved_names))

    def is_locked(self) -> bool:
        """Return whether some process is inside `hold_lock()`."""
        return is_lock_held(self.path / LOCK_FILENAME)

    def read_progress(self) -> ProgressRecord | None:
        """Return the latest progress of the current or last writer, if it reported any."""
        return read_progress(self.path / PROGRESS_FILENAME)


def validate_fields(path: Path, fields: Any, schema: Mapping[str, type]) -> None:
    """Raise UserError, naming `path`, unless `fields` is a JSON object with the keys and types of `schema`."""
    if not isinstance(fields, dict):
        raise build_damaged_file_error(path, f"expected a JSON object, found {type(fields).__name__}")
    for key, expected_type in schema.items():
        if key not in fields:
            raise build_damaged_file_error(path, f"the key {key!r} is missing")
        if not isinstance(fields[key], expected_type):
            raise build_damaged_file_error(path, f"{key!r} should be of type {expected_type.__name__}")
