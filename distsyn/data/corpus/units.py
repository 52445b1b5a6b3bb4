"""Work units: small picklable descriptions of consecutive parts of a corpus, each of which one worker reads."""

import json
from compression import zstd
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

from distsyn.data.corpus.counts import ReadCounts, get_position
from distsyn.data.corpus.documents import CorpusItem
from distsyn.data.corpus.file_reader import ReadOptions
from distsyn.data.corpus.segments import TextPosition
from distsyn.data.io.formats import FileFormat
from distsyn.errors import UserError
from distsyn.sentence import Document, Multiword, Rejection, Sentence


@dataclass
class UnitContent:
    """What a unit contains. In unit order, these concatenate to what iterating over the `Corpus` gives.

    Attributes:
        texts: The paragraphs and treebank sentences. A document may continue in the next unit.
        rejections: The input that cannot be used.
        counts: The counts of both.
        record_values: The `record_fields` of the documents that have any, by document id.
    """

    texts: list[Document | Sentence] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    counts: ReadCounts = field(default_factory=ReadCounts)
    record_values: dict[str, dict[str, str]] = field(default_factory=dict)

    def append_item(self, item: CorpusItem, record_values: dict[str, str]) -> None:
        """Append `item` without counting it."""
        if isinstance(item, Rejection):
            self.rejections.append(item)
            return
        self.texts.append(item)
        if record_values:
            self.record_values[get_position(item)[0]] = record_values

    def to_json(self) -> dict[str, Any]:
        texts = [asdict(text) if isinstance(text, Sentence) else text for text in self.texts]
        return vars(self) | {"texts": texts, "counts": vars(self.counts)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(
            [_restore_text(text) for text in fields["texts"]],
            [Rejection(*rejection) for rejection in fields["rejections"]],
            ReadCounts.from_json(fields["counts"]),
            fields["record_values"],
        )


def _restore_text(fields: Any) -> Document | Sentence:
    if isinstance(fields, list):
        return Document(*fields)
    return Sentence(**fields | {"multiwords": [Multiword(*token) for token in fields["multiwords"]]})


class ByteRange(NamedTuple):
    """Consecutive segments of the plain text or JSON Lines file `path`."""

    path: Path
    file_format: FileFormat
    start: TextPosition
    stop_byte: float = float("inf")

    def read_stream(self, stream: IO[bytes], options: ReadOptions) -> UnitContent:
        """Read the range from `stream`, which is at its start."""
        content = UnitContent()
        reader = options.create_document_reader(self.path)
        items = reader.read_range(stream, self.file_format, self.start, self.stop_byte)
        for item, record_values in options.sample_items(items):
            content.append_item(item, record_values)
            content.counts.count_item(item, reader.name)
        return content


class Unit(NamedTuple):
    """A part of a corpus.

    Attributes:
        unit_index: Its position among the corpus's units, from 0 and without gaps.
        input_bytes: Its share of the corpus's size on disk.
        source: A range of an input file, or a file that `spool.spool_stream` wrote.
        options: How the corpus is read.
    """

    unit_index: int
    input_bytes: int
    source: ByteRange | Path
    options: ReadOptions

    def read_content(self) -> UnitContent:
        if isinstance(self.source, Path):
            return _read_spool_file(self.source, self.options)
        with self.source.path.open("rb") as file:
            file.seek(self.source.start.byte_offset)
            return self.source.read_stream(file, self.options)


def encode_content(content: UnitContent) -> bytes:
    """Return the spool file of `content`, before compression."""
    return json.dumps({"content": content.to_json()}).encode()


def encode_range_header(relative_path: str, file_format: FileFormat, start: TextPosition) -> bytes:
    """Return the first line of the spool file of a `ByteRange`. The range's bytes follow it."""
    return json.dumps({"path": relative_path, "format": file_format.name, "start": start}).encode() + b"\n"


def _read_spool_file(path: Path, options: ReadOptions) -> UnitContent:
    try:
        with zstd.open(path) as file:
            header = json.loads(file.readline())
            if "content" in header:
                return UnitContent.from_json(header["content"])
            start = TextPosition(*header["start"])
            byte_range = ByteRange(Path(options.root, header["path"]), FileFormat[header["format"]], start)
            return byte_range.read_stream(cast(IO[bytes], file), options)
    except (EOFError, zstd.ZstdError, json.JSONDecodeError) as error:
        raise UserError(f"{path} is damaged: {error}. Delete it, and run the command again.") from None
