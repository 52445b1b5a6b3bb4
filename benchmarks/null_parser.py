"""Runs `distsyn` with the parser kind `null_parser`, which makes each paragraph a sentence of one word."""

import json
import re
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Literal

from distsyn.cli import main
from distsyn.parsers.base import Parser, ParserConfig
from distsyn.sentence import Document, Sentence


class NullParser(Parser):
    def tokenize(self, documents: Sequence[Document]) -> list[list[Sentence]]:
        return [[Sentence(["_"], [text.offset], [text.offset + 1], heads=[0], doc_id=text.id)] for text in documents]

    def annotate(self, sentences: Sequence[Sentence]) -> None:
        """Do nothing."""


class NullParserConfig(ParserConfig):
    kind: Literal["null_parser"] = "null_parser"

    def fetch(self, download: bool) -> str:
        return ""

    def build(self, device: str) -> Parser:
        return NullParser(self)


def run_driver() -> None:
    """Run the command in `sys.argv[2:]`, and write this process's CPU time and peak memory to `sys.argv[1]`."""
    import_module("distsyn.stages.parse")
    import_seconds = time.process_time()
    try:
        main(sys.argv[2:])
    finally:
        # Unlike `ru_maxrss`, this is not inherited from the parent process.
        (peak_kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        peak_gigabytes = int(peak_kibibytes) * 1024 / 1e9
        Path(sys.argv[1]).write_text(json.dumps([import_seconds, time.process_time(), peak_gigabytes]))
