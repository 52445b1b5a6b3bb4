"""The three `distsyn questions` stages."""

import json
import random
import sys
from itertools import combinations

import pytest

from distsyn import read_shards
from distsyn.sentence import Sentence
from tests.support import (
    FP32_ON_CPU,
    PROJECT_ROOT,
    TINY_DSE,
    WORDS,
    generate_question_records,
    parse_with_rules,
    read_json_records,
    run_cli,
    run_subprocess,
    write_json_records,
    write_parsed_corpus,
)

SPLITS = ("train", "dev", "test")
MINE_ON_RAY = """
import sys
from distsyn.stages.questions import mine
from tests.support import run_cli
mine.MAX_IN_PROCESS_BYTES = 0
sys.exit(run_cli("questions", "mine", *sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bank")
    records = list(generate_question_records(100))
    records += [record | {"question": "So " + record["question"].upper()} for record in records[:7]]
    assert (
        run_cli("questions", "build", write_json_records(directory / "bank.jsonl", records), "--out", directory / "esg")
        == 0
    )
    return directory / "esg"


def read_completed_sentences(directory, split):
    """Return the lower-case sentences that the answers of a split complete."""
    records = read_json_records(directory / f"{split}.jsonl")
    return {record["question"].replace("___", record["answer"]).lower() for record in records}


@pytest.mark.slow
def test_build_deduplicates_classifies_and_splits_without_losing_questions(dataset_directory):
    train, dev, test = (read_json_records(dataset_directory / f"{split}.jsonl") for split in SPLITS)
    duplicates = read_json_records(dataset_directory / "duplicates.jsonl")
    assert [len(train), len(dev), len(test)] == [81, 9, 10]
    duplicate_pairs = [(record["id"], record["duplicate_of"]) for record in duplicates]
    assert duplicate_pairs == [(100 + index, index) for index in range(7)]
    assert sorted(record["id"] for record in train + dev + test) == list(range(100))
    assert all(record["type"] for record in train)
    assert (dataset_directory / "types.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize("has_doc_ids", [False, True])
def test_build_keeps_each_sentence_in_one_split(tmp_path, has_doc_ids):
    rng = random.Random(0)
    records = []
    for _ in range(40):
        words = rng.choices([word for word in WORDS if len(word) > 2], k=10)
        for blank_index, change_case in [(1, str.lower), (8, str.upper)]:
            question = change_case(" ".join([*words[:blank_index], "___", *words[blank_index + 1 :]]))
            answer = words[blank_index]
            records.append({"question": question, "options": [answer, "never"], "answer": answer, "type": "any"})
            if has_doc_ids:
                records[-1]["doc_id"] = f"exam{len(records)}"
    bank_path = write_json_records(tmp_path / "bank.jsonl", records)

    assert run_cli("questions", "build", bank_path, "distance=0", "--out", tmp_path / "dataset") == 0

    for first_split, second_split in combinations(SPLITS, 2):
        first_sentences = read_completed_sentences(tmp_path / "dataset", first_split)
        assert first_sentences.isdisjoint(read_completed_sentences(tmp_path / "dataset", second_split))
    line_counts = [len(read_json_records(tmp_path / f"dataset/{name}.jsonl")) for name in (*SPLITS, "duplicates")]
    assert sum(line_counts) == len(records)
    assert bool(line_counts[-1]) == has_doc_ids


def test_build_refuses_an_empty_bank_among_others(tmp_path, capsys):
    bank_paths = [
        write_json_records(tmp_path / "full.jsonl", generate_question_records(10)),
        write_json_records(tmp_path / "empty.jsonl", []),
    ]
    assert run_cli("questions", "build", *bank_paths, "--out", tmp_path / "dataset") == 2
    assert "empty.jsonl holds no questions" in capsys.readouterr().err


def test_generate_keeps_held_out_sentences_out_of_training_questions_and_text(tmp_path):
    rng = random.Random(0)
    sentences = []
    for _ in range(100):
        words = rng.choices(WORDS, k=8)
        for variant in (words, [words[0].title(), *words[1:]], [*words, "!"], ["she", "said", *words]):
            sentence = Sentence.from_words(variant)
            sentence.upos = ["VERB"] * len(variant)
            sentences.append(sentence)
    shard_directory = write_parsed_corpus(tmp_path / "shards", sentences)

    assert run_cli("questions", "generate", shard_directory, "--out", tmp_path / "dataset") == 0

    train, dev, test = (read_completed_sentences(tmp_path / "dataset", split) for split in SPLITS)
    corpus_texts = [" ".join(sentence.words).lower() for sentence in read_shards(tmp_path / "dataset/text")]
    assert len(corpus_texts) > 200
    for held_out_texts, other_texts in [
        (test, [*dev, *train, *corpus_texts]),
        (dev, [*train, *corpus_texts]),
    ]:
        assert not any(text.removesuffix(" !") in other for text in held_out_texts for other in other_texts)


@pytest.mark.slow
def test_bert_finetune_loop_runs_end_to_end(tmp_path, dataset_directory, tiny_transformer):
    def run_finetuning(model_directory, run_name):
        overrides = [override for override in TINY_DSE if not override.startswith("embedder.")]
        overrides += [f"data.train={dataset_directory}", f"embedder.model={model_directory}", "train.max_steps=1"]
        assert run_cli("finetune", "finetune/completion_mined_dse", *overrides, "--out", tmp_path / run_name) == 0
        return json.loads((tmp_path / run_name / "results.json").read_text())

    def mine_texts(output_name, *options):
        inputs = [tmp_path / "first", tmp_path / "shards"]
        assert run_cli("questions", "mine", *inputs, "--out", tmp_path / output_name, *options) == 0
        return [" ".join(sentence.words) for sentence in read_shards(tmp_path / output_name)]

    rng = random.Random(0)
    base_model = tiny_transformer("bert")
    random_texts = [" ".join(rng.choices(WORDS, k=12)) for _ in range(600)]
    leaking_texts = [
        "Well , " + text.title()
        for split in ("dev", "test")
        for text in sorted(read_completed_sentences(dataset_directory, split))
    ]
    sentences = [parse_with_rules(text) for text in random_texts + ["nothing of use"] * 20 + leaking_texts]
    write_parsed_corpus(tmp_path / "shards", sentences[::2], sentences[1::2])

    assert run_finetuning(base_model, "first")["test"]["examples"] == 10
    mined_texts = mine_texts("mined")
    phrases = [record["phrase"] for record in read_json_records(tmp_path / "mined/phrases.jsonl")]
    expected_texts = [text for text in random_texts if any(f" {phrase} " in f" {text} " for phrase in phrases)]
    assert sorted(mined_texts) == sorted(expected_texts)
    limited_texts = mine_texts("limited", "--megabytes", "0.002")
    assert 1900 < sum(len(text) + 1 for text in limited_texts) <= 2000
    assert all(record["sentences"] for record in read_json_records(tmp_path / "limited/phrases.jsonl"))
    ray_arguments = [tmp_path / "first", tmp_path / "shards", "--megabytes", "0.002", "--out", tmp_path / "on-ray"]
    run_subprocess(sys.executable, "-c", MINE_ON_RAY, *ray_arguments, cwd=PROJECT_ROOT)
    for name in ("000000.parquet", "000001.parquet", "phrases.jsonl"):
        assert (tmp_path / "on-ray" / name).read_bytes() == (tmp_path / "limited" / name).read_bytes()

    overrides = [
        f"data.train={tmp_path / 'mined'}",
        f"model.init={base_model}",
        "model.max_length=16",
        *FP32_ON_CPU,
    ]
    overrides += ["train.batch_size=8", "train.max_steps=2"]
    assert run_cli("pretrain", "pretrain/bert_mined", *overrides, "--out", tmp_path / "bert") == 0
    assert run_finetuning(tmp_path / "bert", "second")["test"]["examples"] == 10

    run_directories = [tmp_path / "first", tmp_path / "second"]
    options = ["--name", "$a_$b <x>", "--name", "_second", "--text", "a cat", "--layer", 2, "--head", 1]
    for plot_kind, suffix in [("errors", "svg"), ("attention", "png")]:
        plot_path = tmp_path / f"{plot_kind}.{suffix}"
        assert run_cli("plot", plot_kind, *run_directories, *options, "--out", plot_path) == 0
        assert plot_path.stat().st_size > 5000
