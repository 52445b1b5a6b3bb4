"""Write one small directory in each stored format, with the outputs that later releases must reproduce.

Usage, in the environment of the release to record:  python write_fixtures.py ARCHIVE.tar.xz

Pipelines and token caches record absolute paths, so the fixtures are written, and later extracted, in
`FIXTURE_DIRECTORY`. All text is generated.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

FIXTURE_DIRECTORY = Path("/tmp/distsyn-format-fixtures")
NOUNS = ["cat", "dog", "bird", "farmer", "child", "horse", "teacher", "river"]
VERBS = ["sees", "likes", "chases"]
ADJECTIVES = ["old", "small", "quiet", "green"]

COMMON = ["device=cpu", "train.precision=fp32", "train.batch_size=8", "train.log_every_steps=1"]
BERT = [
    "pretrain",
    "pretrain/bert_tiny",
    "model.max_length=16",
    "model.scratch={layers: 1, width: 16, heads: 2, vocab_size: 120}",
    "model.dropout=0.1",
    "data.dev_windows=8",
    *COMMON,
]
BILM = [
    "pretrain",
    "pretrain/bilm_tiny",
    "model.max_length=10",
    "model.shape={character_size: 4, filters: [4, 8], hidden_size: 12, width: 6}",
    "data.dev_windows=8",
    *COMMON,
]
VECTORS = ["embedder.width=8"]
TRANSFORMER = ["embedder.kind=transformer", "embedder.model=runs/bert", "train.lr=1e-3"]
DSE = ["encoder.kind=dse", "encoder.hidden_size=6", "encoder.relation_size=4"]


def build_encoder_overrides(kind, hidden_size=4):
    return [f"encoder.kind={kind}", f"encoder.hidden_size={hidden_size}"]


# Run name -> (task, overrides). Together they cover every task, embedder and encoder.
FINETUNE_RUNS = {
    "relation_dse": ("relation", [*VECTORS, *DSE]),
    "relation_transformer": ("relation", [*TRANSFORMER, *DSE, "encoder.fusion=gate"]),
    "completion_dse": ("completion", [*VECTORS, *DSE]),
    "completion_language_model": ("completion", [*VECTORS, *DSE, "task.language_model=runs/bert"]),
    "classification_bilm": ("classification", ["embedder.kind=bilm", "embedder.model=runs/bilm", *DSE]),
    "classification_tree_lstm": ("classification", [*VECTORS, *build_encoder_overrides("tree_lstm")]),
    "classification_slstm": ("classification", [*VECTORS, *build_encoder_overrides("slstm")]),
    "classification_attention": ("classification", [*VECTORS, *build_encoder_overrides("transformer", 7)]),
    "classification_multitask": ("classification", [*VECTORS, *build_encoder_overrides("multitask")]),
    "nli_communication": (
        "nli",
        [*VECTORS, *build_encoder_overrides("communication"), "encoder.steps=2", "task.hidden_size=6"],
    ),
    "nli_esim": ("nli", [*VECTORS, *build_encoder_overrides("bilstm"), "task.matching=esim", "task.hidden_size=4"]),
    "nli_joint": ("nli", [*TRANSFORMER, "encoder.kind=none", "task.joint=true", "task.hidden_size=4"]),
    "factuality_gcn": ("factuality", [*VECTORS, *build_encoder_overrides("gcn")]),
    "srl_ensemble": ("srl", [*VECTORS, *build_encoder_overrides("ensemble")]),
    "dependency_hashed": (
        "dependency",
        [
            "embedder={width: 8, form_rows: 50, affix_rows: 50}",
            "encoder={layers: 1, hidden_size: 4}",
            "task.size=4",
            "data.dev=data/dependency-dev.conllu",
        ],
    ),
}
DATA_SUFFIXES = {"srl": "conll", "dependency": "conllu"}
PIPELINE_RECIPE = """\
stages:
  shards: {run: parse, settings: {inputs: [corpus.txt], workers: 1, parser: {precision: fp32}}}
  Topic:
    run: finetune
    recipe: finetune/classification_tiny
    settings:
      data: {train: data/classification-train.jsonl, test: data/classification-test.jsonl}
      parser: {precision: fp32}
      embedder: {width: 8}
      encoder: {hidden_size: 4, relation_size: 4}
      train: {max_steps: 4, precision: fp32}
    seeds: [0, 1]
  report: {run: report}
"""


def generate_sentences(count, seed):
    """Return distinct six-word sentences of the form "The ADJECTIVE NOUN VERB the NOUN"."""
    sentences = [
        ["The", adjective, subject, verb, "the", direct_object]
        for adjective in ADJECTIVES
        for subject in NOUNS
        for verb in VERBS
        for direct_object in NOUNS
    ]
    random.Random(0).shuffle(sentences)
    return sentences[seed * 100 : seed * 100 + count]


def build_record(task, words):
    text = " ".join(words) + "."
    verb = words[3]
    if task == "relation":
        return {"text": text, "head": words[1], "tail": verb, "label": verb}
    if task == "completion":
        return {"question": text.replace(verb, "___"), "options": [verb, "green", "of"], "answer": verb}
    if task == "nli":
        return {"premise": text, "hypothesis": f"A {words[2]} chases.", "label": str(verb == "chases").lower()}
    if task == "factuality":
        return {"words": words, "index": 3, "score": VERBS.index(verb) - 1}
    return {"text": text, "label": verb}


def format_example(task, words):
    if task not in DATA_SUFFIXES:
        return json.dumps(build_record(task, words)) + "\n"
    heads = [3, 3, 4, 0, 6, 4]
    relations = ["det", "amod", "nsubj", "root", "det", "obj"]
    tags = ["DET", "ADJ", "NOUN", "VERB", "DET", "NOUN"]
    frames = ["_\t_\t_", "_\t_\t_", "_\t_\tA0", "Y\tsee.01\t_", "_\t_\t_", "_\t_\tA1"]
    rows = []
    for index, (word, head, relation, tag, frame) in enumerate(zip(words, heads, relations, tags, frames, strict=True)):
        if task == "srl":
            rows.append(f"{index + 1}\t{word}\t_\t_\t{tag}\t{tag}\t_\t_\t{head}\t_\t{relation}\t_\t{frame}\n")
        else:
            rows.append(f"{index + 1}\t{word}\t_\t{tag}\t_\t_\t{head}\t{relation}\t_\t_\n")
    return "".join(rows) + "\n"


def get_data_path(task, split):
    return f"data/{task}-{split}.{DATA_SUFFIXES.get(task, 'jsonl')}"


def write_inputs():
    Path("data").mkdir()
    Path("corpus.txt").write_text("".join(" ".join(words) + ".\n\n" for words in generate_sentences(300, 3)))
    Path("pipeline.yaml").write_text(PIPELINE_RECIPE)
    for task in {task for task, _ in FINETUNE_RUNS.values()}:
        for seed, (split, count) in enumerate([("train", 40), ("test", 6), ("dev", 6)]):
            examples = [format_example(task, words) for words in generate_sentences(count, seed)]
            Path(get_data_path(task, split)).write_text("".join(examples))


def build_finetune_command(task, overrides, step_count):
    data = [f"data.{split}={get_data_path(task, split)}" for split in ("train", "test")]
    schedule = [f"train.max_steps={step_count}", "train.eval_every_steps=100"]
    return ["finetune", f"finetune/{task}_tiny", *data, "parser.precision=fp32", *COMMON, *schedule, *overrides]


def truncate_modification_times(paths):
    """A token cache's key covers its input's modification time in nanoseconds, which tar does not preserve."""
    for path in paths:
        seconds = int(path.stat().st_mtime)
        os.utime(path, (seconds, seconds))


def run_distsyn(*arguments):
    return subprocess.check_output([sys.executable, "-m", "distsyn", *arguments], text=True)


def write_interrupted_run(command, name):
    """Stop one run with SIGTERM after its first logged step, and finish a copy of it as the reference."""
    run_directory = Path("interrupted", name)
    process = subprocess.Popen([sys.executable, "-m", "distsyn", *command, "--out", str(run_directory)])
    metrics_path = run_directory / "metrics.jsonl"
    while process.poll() is None and not (metrics_path.exists() and metrics_path.stat().st_size):
        time.sleep(0.002)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 75, "the run finished before the signal"
    shutil.copytree(run_directory, Path("resumed", name))
    run_distsyn(*command, "--out", f"resumed/{name}", "keep=model")


def main():
    archive_path = Path(sys.argv[1]).resolve()
    FIXTURE_DIRECTORY.mkdir()
    os.chdir(FIXTURE_DIRECTORY)
    os.environ["DISTSYN_CACHE"] = str(FIXTURE_DIRECTORY / "cache")
    write_inputs()
    Path("expected").mkdir()

    commands = {
        "shards": ["parse", "corpus.txt", "workers=1", "parser.precision=fp32"],
        "runs/bert": [*BERT, "data.train=shards", "train.max_steps=4", "keep=model"],
        "runs/bilm": [*BILM, "data.train=corpus.txt", "train.max_steps=4", "keep=model"],
    }
    for name, (task, overrides) in FINETUNE_RUNS.items():
        commands[f"runs/{name}"] = [*build_finetune_command(task, overrides, 6), "keep=model"]
    commands["pipeline"] = ["pipeline", "pipeline.yaml"]
    for output_directory, command in commands.items():
        run_distsyn(*command, "--out", output_directory)
        if output_directory == "shards":
            truncate_modification_times([Path("corpus.txt"), *Path("shards").iterdir()])
    run_distsyn("export", "shards", "--format", "conllu", "--out", "expected/shards.conllu")
    for name, (task, _) in FINETUNE_RUNS.items():
        Path(f"expected/{name}.jsonl").write_text(run_distsyn("predict", f"runs/{name}", get_data_path(task, "test")))

    interrupted_commands = {
        "bert": [*BERT, "data.train=shards", "train.max_steps=16"],
        "bilm": [*BILM, "data.train=corpus.txt", "train.max_steps=16"],
        "relation": build_finetune_command("relation", [*VECTORS, *DSE], 16),
    }
    for name, command in interrupted_commands.items():
        write_interrupted_run(command, name)
        commands[f"interrupted/{name}"] = command
    Path("commands.json").write_text(json.dumps(commands, indent=1))

    with tarfile.open(archive_path, "w:xz", format=tarfile.PAX_FORMAT) as archive:
        archive.add(FIXTURE_DIRECTORY, ".")
    shutil.rmtree(FIXTURE_DIRECTORY)


if __name__ == "__main__":
    main()
