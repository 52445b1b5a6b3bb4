"""The check that every command makes on its output path before it writes."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from distsyn.errors import UserError


def check_output_path(output_path: Path, inputs: Mapping[str, Path | Iterable[Path] | None] | None = None) -> None:
    """Raise UserError if `output_path` is `-`, is inside an input, or contains an input.

    Args:
        output_path: The value of `--out`.
        inputs: Files, directories or glob patterns, by the name of the setting or argument that lists them.
    """
    if output_path.absolute() == Path("-").absolute():
        raise UserError("--out is '-', but this command cannot write to standard output. Pass a path as --out.")
    resolved_output = output_path.resolve()
    for setting_name, paths in (inputs or {}).items():
        for input_path in [paths] if isinstance(paths, Path) else paths or ():
            resolved_input = input_path.resolve()
            if _is_covered_by(resolved_output, resolved_input):
                raise UserError(
                    f"--out {output_path} is inside {setting_name} ({input_path}): the output and the input overlap, "
                    "so the output would be read as input. Pass an --out outside it."
                )
            if resolved_input.is_relative_to(resolved_output):
                raise UserError(
                    f"{setting_name} ({input_path}) is inside --out {output_path}: the output and the input overlap. "
                    "Pass a separate directory as --out."
                )


def _is_covered_by(output_path: Path, input_path: Path) -> bool:
    """Return whether `input_path`, a path or a glob pattern, selects `output_path` or a directory above it."""
    if input_path.exists():
        return output_path.is_relative_to(input_path)
    return any(path.match(str(input_path)) for path in [output_path, *output_path.parents])
