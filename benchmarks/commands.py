"""Every command and the Python API, at one input size and at ten times that. Tiny models expose all other costs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from benchmarks.parse import read_documents
from benchmarks.processes import run_python
from distsyn.data.corpus.reader import batch_by_characters
from distsyn.data.datasets.conllu import format_conllu
from distsyn.sentence import Document, Sentence
from distsyn.storage.formats.shards import read_shards
from distsyn.storage.json_files import write_json_lines

# At the smaller size:
CHARACTER_COUNT = 200_000
EXAMPLE_COUNT = 500
STEP_COUNT = 20

API_SCRIPT = """import distsyn, json, sys
records = list(map(json.loads, open(sys.argv[2])))
distsyn.parse([record["question"] for record in records])
distsyn.load(sys.argv[1]).predict(records)"""


def write_task_files(sentences: Sequence[Sentence], directory: Path) -> dict[str, Path]:
    """Write each task's data, with arbitrary labels, and return its path by task."""
    records = []
    role_lines = []
    treebank_entries = []
    for index, sentence in enumerate(sentences):
        text, spans = sentence.reconstruct_text()
        hypothesis, _ = sentences[index - 1].reconstruct_text()
        inputs = {"text": text, "head": spans[0], "tail": spans[-1], "premise": text, "hypothesis": hypothesis}
        records.append(inputs | {"words": sentence.words, "index": 0, "score": index % 3, "label": index % 2})
        for word_id, (word, head) in enumerate(zip(sentence.words, sentence.heads, strict=True), 1):
            frame = f"_\tA{word_id % 2}" if head else "do.01\tV"
            role_lines.append(f"{word_id}\t{word}\t_\t_\t_\t_\t{head}\tdep\t_\t_\t{frame}\n")
        role_lines.append("\n")
        treebank_entries.append(format_conllu(sentence, index + 1, True))
    write_json_lines(directory / "records.jsonl", records)
    (directory / "roles.conllu").write_text("".join(role_lines), "utf-8")
    (directory / "trees.conllu").write_text("".join(treebank_entries), "utf-8")
    record_paths = dict.fromkeys(("relation", "nli", "classification", "factuality"), directory / "records.jsonl")
    return record_paths | {"srl": directory / "roles.conllu", "dependency": directory / "trees.conllu"}


def generate_commands(
    paragraphs: Sequence[Document], scale: int, directory: Path
) -> Iterator[tuple[str, list[object]]]:
    """Yield each command's name and arguments. A command must finish before the next is requested."""
    text_path = directory / "text.txt"
    shards = directory / "shards"
    questions = directory / "questions"
    questions_path = questions / "train.jsonl"
    run_directory = directory / "completion"
    selected_paragraphs = next(batch_by_characters(paragraphs, scale * CHARACTER_COUNT))
    text_path.write_text("\n\n".join(paragraph.text for paragraph in selected_paragraphs), "utf-8")
    example_count = scale * EXAMPLE_COUNT
    yield "parse", ["parse", text_path, "--out", shards]
    yield "inspect", ["inspect", shards]
    yield "triples count", ["triples", "count", shards]
    yield "export", ["export", shards, "--format", "conllu", "--out", directory / "export.conllu"]
    for model in ("bert", "bilm"):
        arguments = [f"pretrain/{model}_tiny", f"data.train={shards}", f"train.max_steps={scale * STEP_COUNT}"]
        yield f"prepare, {model}", ["prepare", *arguments]
        yield f"pretrain, {model}", ["pretrain", *arguments, "--out", directory / model]
    yield "questions generate", ["questions", "generate", shards, "--count", example_count, "--out", questions]
    yield "questions build", ["questions", "build", questions_path, "--out", directory / "bank"]
    sentences = list(islice((sentence for sentence in read_shards(shards) if len(sentence) > 3), example_count))
    for task, data_path in ({"completion": questions} | write_task_files(sentences, directory)).items():
        arguments = [f"finetune/{task}_tiny", f"data.train={data_path}", "train.epochs=1"]
        yield f"finetune, {task}", ["finetune", *arguments, "--out", directory / task]
    yield "evaluate", ["evaluate", run_directory, questions_path]
    yield "evaluate-parser", ["evaluate-parser", directory / "trees.conllu"]
    yield "predict", ["predict", run_directory, questions_path]
    yield "API parse and predict", ["-c", API_SCRIPT, run_directory, questions_path]
    yield "questions mine", ["questions", "mine", run_directory, shards, "--out", directory / "mined"]
    yield "report", ["report", run_directory, "--out", directory / "report"]


def measure_commands(text_path: Path) -> Iterator[str]:
    """Yield the lines of a table of seconds and peak memory."""
    paragraphs = read_documents(text_path)
    cells_by_command: dict[str, list[str]] = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as work_directory:
            os.environ["DISTSYN_CACHE"] = f"{work_directory}/cache"
            for name, arguments in generate_commands(paragraphs, scale, Path(work_directory)):
                module_arguments = [] if arguments[0] == "-c" else ["-m", "distsyn"]
                seconds, gigabytes = run_python(*module_arguments, *arguments)
                cells_by_command.setdefault(name, []).append(f"{seconds:8.1f} s{gigabytes:6.2f} GB")
    yield f"{'Commands':<28}{'1x':>19}{'10x':>19}"
    yield from (f"  {name:<26}{''.join(cells)}" for name, cells in cells_by_command.items())
