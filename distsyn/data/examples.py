"""The labelled example that task readers, splits and leak checks share."""

import re
from typing import NamedTuple

from distsyn.data.io.records import Record, get_record_id
from distsyn.sentence import Passage, Sentence

_POSITION_SUFFIX = re.compile(r":(\d+| [^/]*)$")  # ":12" for a line, or ": ID" for an XML element.


class Example(NamedTuple):
    """One training, validation or test example, before parsing.

    Attributes:
        id: The record's `id`, or its index in the input.
        location: File and line, for error messages.
        group: Examples with the same group stay on one side of an automatic train/dev split.
        passages: The texts that the model reads.
        label: The gold label, or None if the example is unlabelled.
        options: The candidate answers of a cloze question, one for each passage.
        sentence: The dataset's gold words and tree, if it has any.
        text: The text as the dataset has it, before blinding or filling in options.
        subset: The name of a part of the dataset that is also scored separately.
        priors: A language model's score for each option.
    """

    id: str | int
    location: str
    group: str
    passages: tuple[Passage, ...]
    label: str | None
    options: tuple[str, ...] = ()
    sentence: Sentence | None = None
    text: str = ""
    subset: str | None = None
    priors: tuple[float, ...] = ()

    @property
    def file_name(self) -> str:
        """`location` without the position in the file."""
        return _POSITION_SUFFIX.sub("", self.location)


def create_text_example(
    record: Record, index: int, passage: Passage, sentence: Sentence | None, label_field: str = "label"
) -> Example:
    """Create an example from a record with one `text` field.

    Args:
        record: The input row.
        index: The record's index in the input, used if it has no `id`.
        passage: What the model reads.
        sentence: The record's gold tree, if any.
        label_field: The field that holds the gold label.
    """
    text = record.require_text("text")
    return Example(
        id=get_record_id(record, index),
        location=record.location,
        group=record.get_text("doc_id") or text,
        passages=(passage,),
        label=record.get_text(label_field),
        sentence=sentence,
        text=text,
        subset=record.get_text("subset"),
    )


def create_word_example(
    example_id: str | int, location: str, sentence: Sentence, word_index: int, label: str | None
) -> Example:
    """Create an example that marks word `word_index` of `sentence`. The parser keeps the sentence's tokenization."""
    text = " ".join(sentence.words)
    word_spans = tuple(sentence.spans)
    passage = Passage(text, marks=((word_spans[word_index],),), atoms=word_spans)
    return Example(example_id, location, sentence.doc_id or text, (passage,), label, sentence=sentence)


def get_marked_word_index(example: Example) -> int:
    """Return the `word_index` that `create_word_example` was called with."""
    passage = example.passages[0]
    return passage.atoms.index(passage.marks[0][0])
