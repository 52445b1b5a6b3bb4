"""`distsyn inspect`: summarizes a directory, or prints one sentence's dependency tree."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc

from distsyn.errors import UserError
from distsyn.sentence import Sentence
from distsyn.storage.formats.model_directory import ModelDirectory
from distsyn.storage.formats.run_directory import RunDirectory
from distsyn.storage.formats.shards import ShardDirectory, read_shard, read_table

MAX_SAMPLED_SHARDS = 64  # A larger directory's histograms come from this many evenly spaced shards.
LENGTH_BIN_SIZE = 10


class _TreeLine(NamedTuple):
    word_id: int  # Counted from 1.
    prefix: str
    child_indentation: str


def inspect_directory(path: Path) -> dict[str, Any]:
    """Return a JSON-serializable summary of a shard, run or model directory."""
    if ShardDirectory(path).has_manifest():
        return {"kind": "shards", **_summarize_shards(ShardDirectory(path))}
    if RunDirectory(path).has_manifest():
        return {"kind": "run", **_summarize_run(RunDirectory(path))}
    if ModelDirectory(path).has_manifest():
        return {"kind": "model", **ModelDirectory(path).read_manifest()}
    raise UserError(
        f"{path} is not a shard, run or model directory: it has no {ShardDirectory.manifest_name}, "
        f"{RunDirectory.manifest_name} or {ModelDirectory.manifest_name} that distsyn wrote."
    )


def find_sentence(path: Path, sentence_id: int) -> Sentence:
    """Read one sentence of a shard directory. `sentence_id` counts from 1, like `sent_id` in `distsyn export`."""
    shards = ShardDirectory(path)
    preceding_count = 0
    for shard_path, shard_entry in zip(shards.list_shard_paths(), shards.read_manifest()["shards"], strict=True):
        if sentence_id <= preceding_count + shard_entry["sentences"]:
            return read_shard(shard_path)[sentence_id - preceding_count - 1]
        preceding_count += shard_entry["sentences"]
    raise UserError(f"{path} has only {preceding_count:,} sentences.")


def format_tree(sentence: Sentence) -> Iterator[str]:
    """Yield lines with the sentence's location and text, and then each word indented under its head."""
    text, _ = sentence.reconstruct_text()
    yield f"{sentence.doc_id}, characters {sentence.starts[0]:,} to {sentence.ends[-1]:,}"
    yield text
    dependent_ids = defaultdict(list)
    for word_id, head_id in enumerate(sentence.heads, 1):
        dependent_ids[head_id].append(word_id)
    stack = [_TreeLine(root_id, "", "") for root_id in reversed(dependent_ids[0])]
    while stack:
        word_id, prefix, indentation = stack.pop()
        index = word_id - 1
        yield f"{prefix}{sentence.relations[index]}: {sentence.words[index]} ({word_id}, {sentence.upos[index]})"
        for child_id in reversed(dependent_ids[word_id]):
            if child_id == dependent_ids[word_id][-1]:
                stack.append(_TreeLine(child_id, indentation + "└─ ", indentation + "   "))
            else:
                stack.append(_TreeLine(child_id, indentation + "├─ ", indentation + "│  "))


def _summarize_shards(shards: ShardDirectory) -> dict[str, Any]:
    summary = shards.read_manifest()
    shard_paths = shards.list_shard_paths() if summary["complete"] else shards.list_written_shards()
    summary["shards"] = len(shard_paths)
    if summary["complete"] and summary["words"]:
        summary["bytes_per_word"] = round(summary["bytes"] / summary["words"], 2)
    summary["identity"] = summary.pop("identity", {})  # List it after the counts.
    stride = math.ceil(len(shard_paths) / MAX_SAMPLED_SHARDS) or 1
    return summary | _compute_histograms(shard_paths[::stride])


def _compute_histograms(shard_paths: Sequence[Path]) -> dict[str, Any]:
    relation_counts: Counter[str] = Counter()
    length_bin_counts: Counter[int] = Counter()
    for shard_path in shard_paths:
        relations = read_table(shard_path, ["relations"])["relations"]
        for row in pc.list_flatten(relations).value_counts().to_pylist():
            relation_counts[row["values"]] += row["counts"]
        sentence_lengths = pc.list_value_length(relations).to_pylist()
        length_bin_counts.update((length - 1) // LENGTH_BIN_SIZE for length in sentence_lengths)
    return {
        "shards_in_distributions": len(shard_paths),
        "relations": dict(relation_counts.most_common()),
        "sentence_lengths": {
            f"{bin_index * LENGTH_BIN_SIZE + 1}-{(bin_index + 1) * LENGTH_BIN_SIZE}": count
            for bin_index, count in sorted(length_bin_counts.items())
        },
    }


def _summarize_run(run: RunDirectory) -> dict[str, Any]:
    run.read_manifest()
    summary: dict[str, Any] = {"complete": run.is_finished()}
    logged_metrics = run.read_metrics()
    if logged_metrics:
        summary["latest"] = logged_metrics[-1]
    summary["checkpoints"] = [checkpoint.path.name for checkpoint in reversed(run.list_checkpoints())]
    return summary | (run.read_results() if run.is_finished() else {})
