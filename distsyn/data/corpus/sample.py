"""Provides an English sample corpus that every Python installation has: the language reference behind `help()`."""

from pathlib import Path
from pydoc_data.topics import topics

from distsyn.storage.atomic import write_text


def ensure_sample_text(cache_directory: Path) -> Path:
    """Return the path of the sample corpus in `cache_directory`, writing it first if it is absent."""
    path = cache_directory / "sample" / "python-reference.txt"
    if not path.exists():
        write_text(path, "\n\n".join(topics[name] for name in sorted(topics)))
    return path
