"""Reads the DDI 2013 corpus as released: its archive, its directory, or any part of that."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from distsyn.data.io.sources import Source, read_sources
from distsyn.errors import UserError
from distsyn.sentence import Span

NEGATIVE_LABEL = "negative"
SUBSET_NAMES = ("DrugBank", "MedLine")  # Each pair's id contains one.
MAX_FILE_BYTES = 20_000_000  # The largest released file has 0.3 MB.

_UNTYPED_INTERACTION_LABEL = "int"

type Mention = tuple[Span, ...]  # A discontinuous mention has several spans.
type _Partition = Literal["train", "test", "drug_ner"]


class DrugPair(NamedTuple):
    """Two drug mentions in a sentence. `label` is None if the pair is not annotated."""

    id: str
    file: str
    document_id: str
    text: str
    head: Mention
    tail: Mention
    other_mentions: tuple[Mention, ...]
    label: str | None


def is_ddi(path: Path) -> bool:
    """Return whether the file, directory or archive `path` contains an XML file."""
    return any(True for _ in _read_xml_sources(path))


def is_whole_corpus(path: Path) -> bool:
    """Return whether `path` has XML files under both a `Train` and a `Test` directory."""
    return {"train", "test"} <= {_get_partition(source, path) for source in _read_xml_sources(path)}


def read_ddi(path: Path, split: str) -> list[DrugPair]:
    """Read the pairs under `path`, ordered by file. If `path` is the whole corpus, read only those of `split`."""
    has_splits = is_whole_corpus(path)
    if has_splits and split == "dev":
        raise UserError(f"{path} has no dev split. Leave data.dev unset to hold out some training documents.")
    pairs: list[DrugPair] = []
    for source in _read_xml_sources(path):
        partition = _get_partition(source, path)
        if partition != "drug_ner" and (partition == split or not has_splits):
            pairs += _read_document(source)
    return sorted(pairs, key=lambda pair: PurePath(pair.file).parts)


def _read_xml_sources(path: Path) -> Iterator[Source]:
    return (source for source in read_sources(path) if source.suffix == ".xml")


def _get_partition(source: Source, path: Path) -> _Partition | None:
    """Identify a file's partition from its directories below `path`, or below the part of a glob before a wildcard."""
    relative_name = os.path.relpath(source.name, os.path.commonpath([source.name, path]) or ".")
    directory_names = [name.lower() for name in PurePath(relative_name).parts[:-1]]
    if any("drugner" in name for name in directory_names):
        return "drug_ner"  # The test set of the other shared task, in which every pair is negative.
    for name in reversed(directory_names):
        if name in ("train", "test"):
            return "train" if name == "train" else "test"
    return None


def _read_document(source: Source) -> list[DrugPair]:
    content = source.read_bytes(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{source.name} has over {MAX_FILE_BYTES:,} bytes. Store each document in its own file.")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # The last two report an unknown encoding.
        raise UserError(f"{source.name} is not valid XML: {error}. Fix it, or download the corpus again.") from None
    documents = root.findall(".//{*}document") or [root]
    if not root.tag.endswith("document") and root.find(".//{*}sentence") is None:
        raise UserError(f"{source.name} is not in the DDI 2013 format: it has no <document> or <sentence> element.")

    pairs: list[DrugPair] = []
    for document in documents:
        for sentence in document.iterfind(".//{*}sentence"):
            try:
                pairs += _read_pairs(sentence, source.name, document.get("id", source.name))
            except (KeyError, ValueError) as error:
                raise UserError(
                    f"{source.name}: sentence {sentence.get('id')} is not in the DDI 2013 format; check {error}."
                ) from None
    return pairs


def _read_pairs(sentence: ElementTree.Element, file: str, document_id: str) -> Iterator[DrugPair]:
    text = sentence.attrib["text"]
    mentions = {
        entity.attrib["id"]: _parse_mention(entity.attrib["charOffset"], text)
        for entity in sentence.iterfind(".//{*}entity")
    }
    for pair in sentence.iterfind(".//{*}pair"):
        head_id = pair.attrib["e1"]
        tail_id = pair.attrib["e2"]
        yield DrugPair(
            id=pair.attrib["id"],
            file=file,
            document_id=document_id,
            text=text,
            head=mentions[head_id],
            tail=mentions[tail_id],
            other_mentions=tuple(
                mention for entity_id, mention in mentions.items() if entity_id not in (head_id, tail_id)
            ),
            label=_parse_label(pair),
        )


def _parse_label(pair: ElementTree.Element) -> str | None:
    match pair.get("ddi", "").strip().lower():
        case "true":
            return pair.get("type", "").strip() or _UNTYPED_INTERACTION_LABEL  # One released pair has no type.
        case "false":
            return NEGATIVE_LABEL
        case "":
            return None
        case value:
            raise ValueError(f"ddi={value!r}, which must be true or false")


def _parse_mention(char_offsets: str, text: str) -> Mention:
    """Convert a `charOffset` attribute, whose ends are inclusive, to spans with exclusive ends."""
    spans = tuple((int(start), int(end) + 1) for start, end in re.findall(r"(\d+)-(\d+)", char_offsets))
    if not spans or not all(start < end <= len(text) for start, end in spans):
        raise ValueError(f"charOffset {char_offsets!r}")
    return spans
