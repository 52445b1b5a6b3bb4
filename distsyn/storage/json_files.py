"""Reading and atomic writing of JSON and JSON Lines files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distsyn.errors import UserError
from distsyn.storage.atomic import write_text


def build_damaged_file_error(path: Path, cause: object) -> UserError:
    """Return the error for a file of distsyn's that is unreadable or has unexpected contents."""
    return UserError(f"{path} is damaged ({cause}). Restore it from a backup, or create its directory again.")


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raises UserError, naming `path`, if it is missing or is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore it from a backup, or create its directory again.") from None
    except (ValueError, RecursionError, IsADirectoryError) as error:
        raise build_damaged_file_error(path, error) from None


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, indented."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def format_json_line(record: Any) -> str:
    """Serialize `record` as one line of a JSON Lines file."""
    return json.dumps(record, ensure_ascii=False) + "\n"


def write_json_lines(path: Path, records: Iterable[Any]) -> None:
    """Write `records` to `path` atomically, one per line."""
    write_text(path, "".join(map(format_json_line, records)))
