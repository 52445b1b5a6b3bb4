"""Writes the results of commands to standard output."""

import json
import sys
from typing import Any

_CONTROL_REPLACEMENTS = dict.fromkeys([*range(0x20), *range(0x7F, 0xA0)], "\ufffd")


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    """Print `fields` as one JSON object, or as YAML."""
    import yaml

    print(json.dumps(fields) if as_json else yaml.safe_dump(fields, sort_keys=False, allow_unicode=True).rstrip())


def print_corpus_text(*cells: object) -> None:
    """Print one tab-separated line in UTF-8, without control characters, which a terminal would interpret."""
    line = "\t".join(str(cell).translate(_CONTROL_REPLACEMENTS) for cell in cells)
    sys.stdout.buffer.write(f"{line}\n".encode())
