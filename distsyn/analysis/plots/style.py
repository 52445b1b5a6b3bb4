"""The style that all plots share, and saving them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from distsyn.errors import UserError
from distsyn.storage.atomic import write_atomically

COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#777777")  # Okabe and Ito's palette.
CREATOR = "distsyn plot"  # Stored in each file's metadata, to recognize the files that may be replaced.
CREATOR_KEYS = {"pdf": "Creator", "png": "Software", "svg": "Creator"}  # By file format.
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#DDDDDD",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
    "text.parse_math": False,  # A dollar sign in a label is text.
}


def validate_plot_path(output_path: Path) -> str:
    """Reject an unknown suffix, or an existing file that distsyn did not plot. Return the file format."""
    file_format = output_path.suffix[1:].lower()
    if file_format not in CREATOR_KEYS:
        raise UserError(f"Cannot plot to {output_path}. Use one of these suffixes: .{', .'.join(CREATOR_KEYS)}.")
    if output_path.exists(follow_symlinks=False):
        is_regular_file = output_path.is_file() and not output_path.is_symlink()
        if not (is_regular_file and CREATOR.encode() in output_path.read_bytes()):
            raise UserError(f"{output_path} exists and is not a distsyn plot. Move it, or pass a different --out.")
    return file_format


@contextmanager
def create_figure(output_path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, and save it to `output_path` on exit. Its size, in inches, grows to fit long labels."""
    file_format = validate_plot_path(output_path)
    with matplotlib.rc_context(_STYLE), write_atomically(output_path) as temporary_path:
        figure = Figure((width, height), dpi=200, layout="constrained")
        yield figure
        metadata = {CREATOR_KEYS[file_format]: CREATOR}
        figure.savefig(temporary_path, format=file_format, bbox_inches="tight", metadata=metadata)
