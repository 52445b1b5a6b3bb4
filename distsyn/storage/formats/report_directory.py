"""The report directory: one HTML page, and its tables as Markdown, LaTeX and CSV."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

from distsyn.storage.atomic import write_text
from distsyn.storage.fingerprints import compute_checksum
from distsyn.storage.formats.base import DirectoryFormat

# How each file begins. This identifies the reports of release 0.1.0, which have no manifest.
_FILE_SIGNATURES = {
    "report.html": (
        b'<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\"><title>Results</title>"
    ),
    "table.md": b"## Scores\n\n| Model | ",
    "table.tex": b"% Needs \\usepackage{booktabs}.\n\\begin{table}[htbp]\n\\centering\\small\n",
    "table.csv": b"data,model,mean,deviation,n,planned,baseline,difference,p_holm,",
}


class RenderedReport(NamedTuple):
    """The text of each file of a report."""

    html: str
    markdown: str
    latex: str
    csv: str


class ReportDirectory(DirectoryFormat):
    """The output of `distsyn report`. The manifest lists checksums, so a file that the user edited is not replaced."""

    format_name = "report"
    format_version = 1
    manifest_name = ".distsyn-report.json"
    manifest_schema: ClassVar[Mapping[str, type]] = {"checksums": list}
    reserved_names = tuple(_FILE_SIGNATURES)

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.page_path = path / "report.html"

    def find_foreign_paths(self) -> list[Path]:
        return [path for path in self._list_report_files() if not self._is_generated(path)]

    def write_report(self, report: RenderedReport) -> None:
        """Write the report's files, replacing those of an earlier report."""
        self.check_writable()
        self.delete_temporaries()
        # The manifest covers the old files too, in case this process is killed before it has replaced them all.
        old_checksums = [compute_checksum(path) for path in self._list_report_files()]
        new_checksums = [hashlib.sha256(text.encode()).hexdigest() for text in report]
        self.write_manifest({"checksums": sorted({*old_checksums, *new_checksums})})
        for name, text in zip(self.reserved_names, report, strict=True):
            write_text(self.path / name, text)

    def _list_report_files(self) -> list[Path]:
        return [path for path in self.list_reserved_paths() if path != self.manifest_path]

    def _is_generated(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if self.manifest_path.exists():
            return compute_checksum(path) in self.read_manifest()["checksums"]
        return path.read_bytes().startswith(_FILE_SIGNATURES[path.name])
