"""Data leakage between splits: duplicate detection that ignores file names, formats, case, spacing and punctuation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from distsyn.console import log
from distsyn.data.examples import Example
from distsyn.data.splits import Split, split_by_group
from distsyn.errors import UserError
from distsyn.sentence import Passage
from distsyn.storage.fingerprints import compute_fingerprint

# Published datasets repeat a small fraction of their examples across splits. More than this is a mistake.
MAX_OVERLAP_FRACTION = 0.25
MAX_COINCIDENTAL_OVERLAP = 2  # In a very small split, this many examples may overlap unless they are all of it.
MIN_COPY_FRACTION = 0.9  # A file is a copy if another file contains this fraction of its examples.
MIN_FILE_FRACTION = 0.05  # Smaller parts of a split, such as one document per file, are not checked as files.

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")

type ExampleKey = tuple[str, ...]


class HeldOutSplit(NamedTuple):
    train: list[Example]
    dev: list[Example]


class _GroupedIndex(NamedTuple):
    group: str
    example_index: int


def get_text_key(text: str) -> str:
    """Return a key that ignores the case, Unicode normalization, white space and punctuation of `text`."""
    folded_text = unicodedata.normalize("NFKC", text).casefold()
    return _NON_ALPHANUMERIC.sub("", folded_text) or folded_text.strip()


def get_example_key(example: Example) -> ExampleKey:
    """Return a key of the model's input: the texts and the positions of their marked spans, without the label."""
    if not example.passages:
        return (get_text_key(_get_source_text(example)),)
    if example.options:
        return tuple(sorted(get_text_key(passage.text) for passage in example.passages))
    is_blinded = example.text not in ("", example.passages[0].text)  # Blinding makes distinct texts equal.
    return (get_text_key(example.text) if is_blinded else "", *map(_get_passage_key, example.passages))


def _get_passage_key(passage: Passage) -> str:
    offsets = [offset for spans in passage.marks for span in spans for offset in span]
    return " ".join([get_text_key(passage.text), *(str(len(get_text_key(passage.text[:end]))) for end in offsets)])


def _get_source_text(example: Example) -> str:
    """Return the text that `example` was made from. Other examples, such as other entity pairs, may share it."""
    if example.options:
        return example.passages[example.options.index(example.label) if example.label is not None else 0].text
    if example.passages:
        return example.text or example.passages[0].text
    return " ".join(example.sentence.words) if example.sentence else example.text


def fingerprint_test_set(examples: Sequence[Example]) -> str:
    """Return a fingerprint of the texts and gold labels, independent of ids, order, file format and blinding."""
    contents = []
    for example in examples:
        texts = [example.text] if example.text else [passage.text for passage in example.passages]
        gold_tree = (example.sentence.words, example.sentence.heads) if example.sentence and not texts else ()
        label = (example.label or "").casefold()
        contents.append(compute_fingerprint([texts, sorted(example.options), gold_tree, label]))
    return compute_fingerprint(sorted(contents))


def hold_out_dev(examples: Sequence[Example], fraction: float) -> HeldOutSplit:
    """Split `examples` into train and dev by group, so that no dev text occurs in train.

    Groups with the same texts are copies, and stay on one side. A text that otherwise distinct groups share, such as
    boilerplate, is removed from train if it is in dev; merging those groups could chain a whole corpus into one.

    Args:
        examples: The training examples.
        fraction: The fraction of groups to hold out.

    Raises:
        UserError: The examples have too few distinct groups.
    """
    text_keys = [get_text_key(_get_source_text(example)) for example in examples]
    keys_by_group: dict[str, set[str]] = defaultdict(set)
    for example, text_key in zip(examples, text_keys, strict=True):
        keys_by_group[example.group].add(text_key)
    groups_by_content: dict[frozenset[str], str] = {}
    merged_groups = {
        group: groups_by_content.setdefault(frozenset(keys_by_group[group]), group) for group in sorted(keys_by_group)
    }
    items = [_GroupedIndex(merged_groups[example.group], index) for index, example in enumerate(examples)]
    train_items, dev_items = split_by_group(items, fraction)

    dev_keys = {text_keys[index] for _, index in dev_items}
    train_examples = [examples[index] for _, index in train_items if text_keys[index] not in dev_keys]
    if not (train_examples and dev_items):
        raise UserError(
            f"{examples[0].file_name} is all one document, or copies of one, so no dev set can be held out. "
            "Add more documents, or set data.dev."
        )
    removed_count = len(train_items) - len(train_examples)
    if removed_count:
        log.info(f"Removed {removed_count:,} training examples whose text also occurs in the held-out dev documents.")
    return HeldOutSplit(train_examples, [examples[index] for _, index in dev_items])


def reject_duplicate_files(examples: Sequence[Example]) -> None:
    """Raise UserError if two of the files that `examples` were read from contain the same examples."""
    indices_by_file = _group_large_files(examples)
    if len(indices_by_file) < 2:
        return
    contents = {
        name: {(get_example_key(examples[index]), (examples[index].label or "").casefold()) for index in indices}
        for name, indices in indices_by_file.items()
    }
    for first_name, second_name in combinations(contents, 2):
        shared_count = len(contents[first_name] & contents[second_name])
        if shared_count >= MIN_COPY_FRACTION * min(len(contents[first_name]), len(contents[second_name])):
            raise UserError(
                f"{first_name} and {second_name} contain the same {shared_count:,} examples, which would be read "
                "twice. Remove one, or name the files of one format, as in 'data/*.csv'."
            )


def check_split_overlaps(examples_by_split: Mapping[Split, Sequence[Example]]) -> dict[str, int]:
    """Count and log the examples that two splits share.

    Returns:
        For each pair of splits, under a key such as `test_in_train`, how many examples of the first are in the second.

    Raises:
        UserError: Two splits read the same file, or share too many examples for a coincidence.
    """
    keys_by_split = {split: list(map(get_example_key, examples)) for split, examples in examples_by_split.items()}
    overlap_counts = {}
    for first_split, second_split in combinations(examples_by_split, 2):
        first_examples = examples_by_split[first_split]
        second_examples = examples_by_split[second_split]
        first_keys = keys_by_split[first_split]
        second_keys = keys_by_split[second_split]
        first_by_key = dict(zip(first_keys, first_examples, strict=True))
        second_key_set = set(second_keys)
        is_in_first = [key in first_by_key for key in second_keys]
        is_in_second = [key in second_key_set for key in first_keys]
        overlap_count = sum(is_in_first)
        overlap_counts[f"{second_split}_in_{first_split}"] = overlap_count
        if not overlap_count:
            continue

        duplicates = [
            (example, first_by_key[key])
            for example, key in zip(second_examples, second_keys, strict=True)
            if key in first_by_key
        ]
        duplicate, original = duplicates[0]
        summary = (
            f"{overlap_count:,} of the {len(second_examples):,} {second_split} examples are also in the {first_split} "
            f"split; for example, {duplicate.location} is at {original.location}."
        )
        if (
            share_records(first_examples, second_examples)
            or _is_excessive_overlap(second_examples, is_in_first)
            or _is_excessive_overlap(first_examples, is_in_second)
        ):
            raise UserError(
                f"data.{first_split} and data.{second_split} hold the same examples: {summary} Remove them from one "
                "split. Without data.dev, a dev set is held out from the training data."
            )
        log.warning(f"{summary} They are kept, so that scores are comparable with other results on this dataset.")
    return overlap_counts


def share_records(examples: Sequence[Example], other_examples: Sequence[Example]) -> bool:
    """Whether some record of some file was read into both `examples` and `other_examples`."""
    return not {example.location for example in examples}.isdisjoint(example.location for example in other_examples)


def _group_large_files(examples: Sequence[Example]) -> dict[str, list[int]]:
    """Return the example indices of each file that has at least `MIN_FILE_FRACTION` of `examples`."""
    indices_by_file: dict[str, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_file[example.file_name].append(index)
    min_count = MIN_FILE_FRACTION * len(examples)
    return {name: indices for name, indices in indices_by_file.items() if len(indices) >= min_count}


def _is_excessive_overlap(examples: Sequence[Example], is_shared: Sequence[bool]) -> bool:
    """Whether the flags in `is_shared` cover much of a split, or almost all of one of its larger files."""
    shared_count = sum(is_shared)
    if shared_count == len(examples):
        return True
    if shared_count <= MAX_COINCIDENTAL_OVERLAP:
        return False
    if shared_count > MAX_OVERLAP_FRACTION * len(examples):
        return True
    return any(
        sum(is_shared[index] for index in indices) >= MIN_COPY_FRACTION * len(indices)
        for indices in _group_large_files(examples).values()
        if len(indices) > MAX_COINCIDENTAL_OVERLAP
    )
