"""The input and output of one shard: the unit that a worker reads, and the columns and report that it writes."""

from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from distsyn.data.corpus.counts import ReadCounts, get_position
from distsyn.data.corpus.duplicates import DuplicateIndex
from distsyn.data.corpus.reader import count_characters
from distsyn.data.corpus.units import Unit, UnitContent
from distsyn.errors import UserError
from distsyn.sentence import Rejection, Sentence
from distsyn.storage.formats.shards import ShardDiagnostics, build_column, read_footer, read_table, write_shard

DUPLICATE_REASON = "a duplicate of "  # The start of a rejection's reason.


class InputReport(NamedTuple):
    """What reading a shard's unit found. The shard stores it, so that no later attempt reads the unit again."""

    rejections: list[Rejection]
    counts: ReadCounts
    field_names: list[str]  # The requested record fields that any document has.

    @classmethod
    def from_content(cls, content: UnitContent) -> Self:
        field_names = {name for values in content.record_values.values() for name in values}
        return cls(content.rejections, content.counts, sorted(field_names))

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"counts": vars(self.counts)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        rejections = [Rejection(*rejection) for rejection in fields["rejections"]]
        return cls(rejections, ReadCounts.from_json(fields["counts"]), fields["field_names"])


class ShardTask(NamedTuple):
    """One unit and its shard.

    Attributes:
        unit: The input. The first of its `record_fields` is the id, and the others are metadata. With none, the shard
            has only the columns of release 0.1.0.
        path: The shard.
        duplicate_index: The documents to leave out.
    """

    unit: Unit
    path: Path
    duplicate_index: DuplicateIndex | None = None

    def read_content(self) -> UnitContent:
        """Read the unit, and reject its duplicates."""
        content = self.unit.read_content()
        if self.duplicate_index:
            originals = self.duplicate_index.read_duplicates(self.unit.unit_index)
            for document_id in dict.fromkeys(get_position(text)[0] for text in content.texts):
                if original_id := originals.get(document_id):
                    content.rejections.append(Rejection(document_id, 0, DUPLICATE_REASON + original_id))
            content.texts = [text for text in content.texts if get_position(text)[0] not in originals]
        return content

    def write_shard(self, content: UnitContent, sentences: Sequence[Sentence], diagnostics: ShardDiagnostics) -> None:
        """Write the `sentences` that were parsed from `content`."""
        record_values = [content.record_values.get(sentence.doc_id, {}) for sentence in sentences]

        def build_field_column(name: str) -> pa.Array:
            return pa.array([values.get(name) for values in record_values], pa.string())

        columns = {}
        if self.unit.options.record_fields:
            id_field, *metadata_fields = self.unit.options.record_fields
            columns["confidence"] = build_column(sentences, "confidence")
            columns["record_id"] = build_field_column(id_field)
            if metadata_fields:
                metadata_columns = list(map(build_field_column, metadata_fields))
                columns["metadata"] = pa.StructArray.from_arrays(metadata_columns, metadata_fields)
        write_shard(self.path, sentences, diagnostics, InputReport.from_content(content).to_json(), columns)

    def verify_shard(self) -> InputReport:
        """Raise `UserError` unless the existing shard parsed or rejected all of the unit's texts and nothing else.

        Shard boundaries move if another release reads the same input differently. Resuming would then lose or repeat
        text.
        """
        footer = read_footer(self.path)
        if footer.input_report:  # This release wrote it.
            return InputReport.from_json(footer.input_report)
        content = self.read_content()
        table = read_table(self.path, ["doc_id", "starts"])
        document_ids = table["doc_id"].to_pylist()
        if not all(document_ids):  # A plugin parser need not record positions.
            return InputReport.from_content(content)
        shard_positions = list(zip(document_ids, pc.list_element(table["starts"], 0).to_pylist(), strict=True))
        shard_positions += [(rejection.id, rejection.offset) for rejection in footer.diagnostics.rejected]

        text_lengths = {get_position(text): count_characters(text) for text in content.texts}
        text_positions = sorted(text_lengths) or [("", 0)]
        covered_positions = set()
        for document_id, offset in shard_positions:
            text_id, text_offset = text_positions[bisect_right(text_positions, (document_id, offset)) - 1]
            is_inside_text = text_id == document_id and 0 <= offset - text_offset <= text_lengths[text_id, text_offset]
            covered_positions.add((text_id, text_offset) if is_inside_text else None)
        if covered_positions != text_lengths.keys():
            raise UserError(
                f"{self.path} does not contain the text that the input now gives for it, up to "
                f"{content.counts.last_document_id}. Another distsyn release probably wrote it. Delete it and the "
                "later shards, and run the command again."
            )
        return InputReport.from_content(content)
