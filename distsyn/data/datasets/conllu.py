"""Reads and writes CoNLL-U, and provides the parts that the other CoNLL formats share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import PurePath
from typing import NamedTuple

from distsyn.data.io.formats import CONLLU_ROW, require_text_format
from distsyn.data.io.sources import Source
from distsyn.errors import UserError
from distsyn.sentence import Sentence

MAX_BLOCK_LINES = 10_000
UNSPECIFIED = "_"

_NO_SPACE_AFTER = "SpaceAfter=No"
_ID, _FORM, _LEMMA, _UPOS, _XPOS, _FEATS, _HEAD, _DEPREL, _DEPS, _MISC = range(10)


class NumberedLine(NamedTuple):
    line_number: int
    text: str


type Block = list[NumberedLine]  # The lines of one sentence.


class TreebankEntry(NamedTuple):
    """A sentence, the line of its first word, and its `# sent_id` if it has one."""

    sentence: Sentence
    line_number: int
    sent_id: str | None


class _MultiwordRow(NamedTuple):
    last_word_id: int
    cells: list[str]


def read_entries(source: Source, exact_spacing: bool = False) -> Iterator[TreebankEntry]:
    """Yield the sentences of a CoNLL-U source. The first malformed sentence raises `UserError`.

    `TreebankReader` documents `exact_spacing`.
    """
    reader = TreebankReader(source.name, PurePath(source.name).name, exact_spacing)
    return filter(None, map(reader.read_block, read_blocks(source, "CoNLL-U")))


def read_blocks(source: Source, expected_format: str) -> Iterator[Block]:
    """Yield the sentence blocks of a source in the CoNLL format that messages call `expected_format`."""
    require_text_format(source, expected_format)
    with source.open_lines() as lines:
        yield from split_blocks(lines)


def split_blocks(lines: Iterable[str]) -> Iterator[Block]:
    """Split `lines` at blank lines. A block is truncated to `MAX_BLOCK_LINES`, which bounds memory."""
    for has_text, group in groupby(enumerate(lines, 1), key=lambda numbered_line: bool(numbered_line[1].strip())):
        if has_text:
            yield [
                NumberedLine(line_number, line.rstrip("\r\n")) for line_number, line in islice(group, MAX_BLOCK_LINES)
            ]


class TreebankReader:
    """Parses a CoNLL-U file's blocks in order, and assigns character offsets as if each document were one text.

    Sentences are one character apart, and paragraphs two.

    Args:
        file: The file's name in messages.
        document_name: The prefix of each document id.
        exact_spacing: Whether a sentence that ends with `SpaceAfter=No` adjoins the next one of its paragraph. Stored
            shards and runs depend on the offsets without it.
    """

    def __init__(self, file: str, document_name: str, exact_spacing: bool = False) -> None:
        self.file = file
        self.document_name = document_name
        self.document_id = document_name
        self.exact_spacing = exact_spacing
        self.end_offset = -1  # Of the previous sentence in the document.
        self.separator_length = 1  # The characters between that sentence and the next.

    def read_block(self, block: Block) -> TreebankEntry | None:
        """Parse the next block. Return None if it has only comments."""
        comments = _parse_comments(block)
        if "newdoc" in comments:
            self.document_id = f"{self.document_name}:{block[0].line_number}"
            self.end_offset = -1
            self.separator_length = 1
        elif "newpar" in comments and self.end_offset > 0:
            self.end_offset += 1
            self.separator_length = 1
        validate_block_length(self.file, block)
        rows = [line for line in block if not line.text.startswith("#")]
        if not rows:
            return None
        sentence = self._parse_sentence(rows)
        tree_error = find_tree_error(sentence.heads) if sentence.heads else None
        if tree_error:
            name = f"sentence {comments['sent_id']}" if "sent_id" in comments else "this sentence"
            raise UserError(
                f"{self.file}:{rows[0].line_number}: {name} is not a tree: {tree_error}. Fix its HEAD column."
            )
        self.end_offset = sentence.ends[-1]
        return TreebankEntry(sentence, rows[0].line_number, comments.get("sent_id"))

    def _parse_sentence(self, rows: Block) -> Sentence:
        word_rows, multiword_rows = self._parse_rows(rows)
        heads = [cells[_HEAD] for cells in word_rows]
        has_tree = set(heads) != {UNSPECIFIED}
        if not word_rows or (has_tree and not all(map(is_word_id, heads))):
            raise UserError(
                f"{self.file}:{rows[0].line_number}: a sentence needs words, each with a number for its HEAD."
            )

        sentence = Sentence([], [], [], doc_id=self.document_id)
        offset = self.end_offset + self.separator_length
        while (word_index := len(sentence)) < len(word_rows):
            last_word_id, token_cells = multiword_rows.get(word_index) or (word_index + 1, word_rows[word_index])
            sentence.add_token(
                token_cells[_FORM], offset, [cells[_FORM] for cells in word_rows[word_index:last_word_id]]
            )
            offset += len(token_cells[_FORM])
            if _NO_SPACE_AFTER not in token_cells[_MISC].split("|"):
                offset += 1
        if self.exact_spacing:
            self.separator_length = offset - sentence.ends[-1]
        if has_tree:
            sentence.heads = [int(head) for head in heads]
            sentence.relations = [cells[_DEPREL] for cells in word_rows]
            sentence.upos = [cells[_UPOS] for cells in word_rows]
            lemmas = [cells[_LEMMA] for cells in word_rows]
            sentence.lemmas = lemmas if set(lemmas) != {UNSPECIFIED} else []
        return sentence

    def _parse_rows(self, rows: Block) -> tuple[list[list[str]], dict[int, _MultiwordRow]]:
        """Return the cells of each word, and the multiword tokens by the index of their first word."""
        word_rows: list[list[str]] = []
        multiword_rows = {}
        for line_number, line in rows:
            if not CONLLU_ROW.match(line):
                raise UserError(f"{self.file}:{line_number}: expected CoNLL-U's ten columns, separated by tabs.")
            cells = [cell.strip() for cell in line.split("\t")]
            if "." in cells[_ID]:  # An empty node, which only enhanced dependencies use.
                continue
            first_id, _, last_id = cells[_ID].partition("-")
            expected_id = len(word_rows) + 1
            if int(first_id) != expected_id or int(last_id or first_id) < expected_id or not cells[_FORM]:
                raise UserError(
                    f"{self.file}:{line_number}: expected word {expected_id} and its form. Number the words from 1, "
                    "and end each sentence with a blank line."
                )
            if last_id:
                multiword_rows[len(word_rows)] = _MultiwordRow(int(last_id), cells)
            else:
                word_rows.append(cells)
        return word_rows, multiword_rows


def _parse_comments(block: Block) -> dict[str, str]:
    """Return the `# key = value` comments of `block`. `newdoc id` and `newpar id` become `newdoc` and `newpar`."""
    comments = {}
    for line in block:
        if line.text.startswith("#"):
            key, _, value = line.text[1:].partition("=")
            comments[key.strip().removesuffix(" id")] = value.strip()
    return comments


def validate_block_length(file: str, block: Block) -> None:
    """Raise `UserError` if `split_blocks` truncated `block`."""
    if len(block) == MAX_BLOCK_LINES:
        raise UserError(
            f"{file}:{block[0].line_number}: a sentence of {MAX_BLOCK_LINES:,} lines or more. "
            "End each sentence with a blank line."
        )


def is_word_id(cell: str) -> bool:
    """Return whether `cell` is a non-negative integer of at most nine digits."""
    return cell.isdecimal() and len(cell) < 10


def split_cells(line: str) -> list[str]:
    """Split a row of a CoNLL format other than CoNLL-U at tabs or, if it has none, at spaces."""
    line = line.strip()
    return [cell.strip() for cell in line.split("\t" if "\t" in line else None)]


def build_sentence(location: str, words: Sequence[str], heads: Sequence[str], relations: Sequence[str]) -> Sentence:
    """Build a sentence from tokenized words, and validate its tree.

    Args:
        location: The file and line, for messages.
        words: The word forms.
        heads: Each word's head, counted from 1, with 0 for ROOT. If all are `_`, the sentence has no tree.
        relations: Each word's dependency relation.
    """
    if not all(map(str.strip, words)):
        raise UserError(f"{location}: a word is empty. Remove it.")
    sentence = Sentence.from_words(words)
    if set(heads) == {UNSPECIFIED}:
        return sentence
    if not (len(words) == len(heads) == len(relations) and all(map(is_word_id, heads))):
        raise UserError(f"{location}: each word needs a relation, and a head counted from 1, where 0 is ROOT.")
    sentence.heads = [int(head) for head in heads]
    sentence.relations = list(relations)
    if tree_error := find_tree_error(sentence.heads):
        raise UserError(f"{location}: this sentence is not a tree: {tree_error}. Fix its heads.")
    return sentence


def find_tree_error(heads: list[int]) -> str | None:
    """Describe why `heads` do not form a tree or forest under ROOT, or return None if they do."""
    if max(heads) > len(heads):
        return f"it has no word {max(heads)} (a blank line inside a sentence ends it)"
    ancestors = [0, *heads]
    for _ in range(len(heads).bit_length()):  # Pointer jumping: each pass doubles the distance to the ancestor.
        ancestors = [ancestors[ancestor] for ancestor in ancestors]
    return f"word {max(ancestors)} is its own ancestor" if any(ancestors) else None


def format_conllu(sentence: Sentence, sent_id: int, new_document: bool) -> str:
    """Format a parsed sentence as a CoNLL-U block, with its final blank line.

    Args:
        sentence: A sentence with heads, relations and UPOS tags.
        sent_id: The value of the `# sent_id` comment.
        new_document: Whether to start with a `# newdoc` comment.
    """
    text, spans = sentence.reconstruct_text()
    lines = [f"# newdoc id = {' '.join(sentence.doc_id.split())}"] if new_document else []
    lines += [f"# sent_id = {sent_id}", f"# text = {text}"]
    multiwords_by_start = {token.start: token for token in sentence.multiwords}
    multiword_last_id = 0

    def format_misc(word_id: int) -> str:
        end = spans[word_id - 1][1]
        return _NO_SPACE_AFTER if text[end : end + 1].strip() else UNSPECIFIED

    for index, word in enumerate(sentence.words):
        word_id = index + 1
        if token := multiwords_by_start.pop(sentence.starts[index], None):
            multiword_last_id = sum(start < token.end for start in sentence.starts)
            lines.append(
                f"{word_id}-{multiword_last_id}\t{token.text}\t_\t_\t_\t_\t_\t_\t_\t{format_misc(multiword_last_id)}"
            )
        lemma = sentence.lemmas[index] if sentence.lemmas else UNSPECIFIED
        misc = format_misc(word_id) if word_id > multiword_last_id else UNSPECIFIED
        lines.append(
            f"{word_id}\t{word}\t{lemma}\t{sentence.upos[index]}\t_\t_\t"
            f"{sentence.heads[index]}\t{sentence.relations[index]}\t_\t{misc}"
        )
    return "\n".join(lines) + "\n\n"
