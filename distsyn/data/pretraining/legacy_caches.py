"""Finds the vocabularies and token caches of release 0.1.0, which keyed them by path, size and mtime, not content."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from distsyn.data.pretraining.text_source import TextSource
from distsyn.storage.fingerprints import compute_fingerprint

_TEXT_SETTINGS = ("field", "layout", "encoding", "max_document_chars")


def compute_legacy_key(sources: Sequence[TextSource], *key_parts: Any) -> str:
    """Return the name that release 0.1.0 gave to the cache entry for `sources` and `key_parts`."""
    source_keys = []
    for source in sources:
        listing = [(path, stat.st_size, stat.st_mtime_ns) for path in source.files for stat in [path.stat()]]
        text_settings = {name: getattr(source.config, name) for name in _TEXT_SETTINGS}
        source_keys.append(compute_fingerprint([listing, text_settings, *source.get_selection_key()]))
    return compute_fingerprint([source_keys, *key_parts])


def is_provably_current(entry_directory: Path, input_paths: Iterable[Path]) -> bool:
    """Return whether no input has changed since the cache entry was written.

    The kernel sets a file's ctime at every write, and unlike its mtime, `cp -p` and `touch` cannot set it back.
    """
    written_ns = max((path.stat().st_mtime_ns for path in entry_directory.glob("*.json")), default=0)
    return all(max(path.stat().st_ctime_ns, path.lstat().st_ctime_ns) <= written_ns for path in input_paths)
