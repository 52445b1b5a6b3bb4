"""Counts the documents and rejections of a corpus, in parts that can be summed."""

from dataclasses import dataclass
from typing import Any, Self

from distsyn.data.corpus.documents import EMPTY_DOCUMENT_REASON, CorpusItem
from distsyn.errors import UserError
from distsyn.sentence import Rejection, Sentence

# Reading stops early if more than this fraction is rejected after this many records.
_EARLY_STOP_REJECTED_FRACTION = 0.5
_EARLY_STOP_RECORD_COUNT = 1000

type Position = tuple[str, int]  # A document id and a character offset.


def get_position(item: CorpusItem) -> Position:
    """Return the document of `item`, and its character offset in that document."""
    return (item.doc_id, item.starts[0]) if isinstance(item, Sentence) else (item.id, item.offset)


@dataclass
class ReadCounts:
    """The counts of consecutive items.

    Attributes:
        record_count: What can be rejected singly: records, paragraphs of plain text and treebank sentences.
        rejected_count: The rejections, apart from empty documents.
        unreadable_bytes: The size on disk of the files and archive members that could not be read.
        first_document_id: The first document, if the preceding items may have counted it too.
    """

    document_count: int = 0
    record_count: int = 0
    rejected_count: int = 0
    unreadable_bytes: int = 0
    first_rejected: Rejection | None = None
    first_document_id: str | None = None
    last_document_id: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Restore `vars(counts)` from JSON."""
        counts = cls(**fields)
        counts.first_rejected = fields["first_rejected"] and Rejection(*fields["first_rejected"])
        return counts

    def count_item(self, item: CorpusItem, source_name: str) -> None:
        """Count the next item, which is from the file or archive member `source_name`."""
        document_id, _ = get_position(item)
        is_new_document = document_id != self.last_document_id
        if is_new_document:
            self.document_count += 1
            if self.last_document_id is None:
                self.first_document_id = document_id
            self.last_document_id = document_id
        if is_new_document or document_id == source_name or isinstance(item, Sentence):
            self.record_count += 1
        if isinstance(item, Rejection):
            self.count_rejection(item)

    def count_rejection(self, rejection: Rejection) -> None:
        if rejection.reason != EMPTY_DOCUMENT_REASON:
            self.rejected_count += 1
            self.first_rejected = self.first_rejected or rejection

    def add_counts(self, other: ReadCounts) -> None:
        """Add the counts of the items that follow. In any other order, only `document_count` is inexact."""
        continues_document = other.first_document_id is not None and other.first_document_id == self.last_document_id
        self.document_count += other.document_count - int(continues_document)
        self.record_count += other.record_count
        self.rejected_count += other.rejected_count
        self.unreadable_bytes += other.unreadable_bytes
        self.first_rejected = self.first_rejected or other.first_rejected
        self.first_document_id = self.first_document_id or other.first_document_id
        self.last_document_id = other.last_document_id or self.last_document_id

    def validate_rejection_rate(self, total_bytes: int, max_rejected: float, min_limit: float = 0) -> None:
        """Raise if the rejected fraction of the records or of `total_bytes` exceeds `max_rejected` and `min_limit`."""
        record_fraction = self.rejected_count / max(self.record_count, 1)
        byte_fraction = self.unreadable_bytes / max(total_bytes, 1)
        rejected_fraction = min(max(record_fraction, byte_fraction), 1)
        if self.first_rejected and rejected_fraction > max(max_rejected, min_limit):
            raise UserError(
                f"{rejected_fraction:.1%} of the input cannot be used, and max_rejected is {max_rejected:.1%}. "
                f"The first of {self.rejected_count:,} rejections is {self.first_rejected}.\n"
                "Fix the input, or raise max_rejected."
            )

    def stop_if_mostly_rejected(self, total_bytes: int, max_rejected: float) -> None:
        """Like `validate_rejection_rate`, for a corpus that is only partly read."""
        if self.record_count >= _EARLY_STOP_RECORD_COUNT:
            self.validate_rejection_rate(total_bytes, max_rejected, _EARLY_STOP_REJECTED_FRACTION)
