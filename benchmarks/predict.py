"""Classifying raw sentences with BERT-base + DSE, parsing included, against Transformers' pipeline on BERT-base."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import distsyn
from benchmarks.parse import read_documents
from benchmarks.processes import run_python
from distsyn.models.huggingface.loading import import_transformers, resolve_model_directory
from distsyn.storage.json_files import write_json_lines
from distsyn.train.throughput import measure_seconds

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
TIMED_BATCH_SIZE_COUNT = 3
ROUND_COUNT = 5


def train_classifier(model_directory: str, sentences: list[str], work_directory: Path) -> Path:
    """Train for one step, since only the architecture matters, and return the run's directory."""
    data_path = work_directory / "data.jsonl"
    write_json_lines(data_path, ({"text": text, "label": index % 2} for index, text in enumerate(sentences)))
    overrides = ["task.kind=classification", "parser.kind=builtin", f"embedder.model={model_directory}"]
    overrides += ["train.max_steps=1", f"data.train={data_path}", f"cache={work_directory / 'cache'}", "keep=model"]
    run_python("-m", "distsyn", "finetune", "finetune/ddi_bert_dse", *overrides, "--out", work_directory / "run")
    return work_directory / "run"


def compare_prediction(
    model_name: str, text_path: Path, round_size: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, float]]:
    """Yield each implementation's name and sentences per second, on the sentences in their original order.

    The implementations alternate every `round_size` sentences, which averages out changes in the machine's speed.
    """
    paragraphs = [paragraph.text for paragraph in read_documents(text_path)[: 2 * ROUND_COUNT * round_size]]
    texts = (sentence.reconstruct_text()[0] for sentences in distsyn.parse(paragraphs) for sentence in sentences)
    distinct_texts = list(dict.fromkeys(texts))
    warmup_texts = distinct_texts[: round_size // 4]
    timed_texts = distinct_texts[len(warmup_texts) :][: ROUND_COUNT * round_size]

    model_directory = str(resolve_model_directory(model_name, download=True))
    pipeline = import_transformers().pipeline("text-classification", model_directory, dtype=dtype, device=device)
    pipelines = {size: partial(pipeline, truncation=True, batch_size=size) for size in BATCH_SIZES}
    pipelines[1](warmup_texts[:20])
    trial_seconds = {size: measure_seconds(partial(pipelines[size], warmup_texts), device) for size in BATCH_SIZES}
    best_sizes = sorted(BATCH_SIZES, key=trial_seconds.__getitem__)[:TIMED_BATCH_SIZE_COUNT]

    with tempfile.TemporaryDirectory() as work_directory:
        model = distsyn.load(train_classifier(model_directory, warmup_texts[:20], Path(work_directory)))
        model.predict(warmup_texts)
        predictors: dict[str, Callable[[list[str]], object]] = {
            **{f"pipeline, batch size {size}": pipelines[size] for size in sorted(best_sizes)},
            "distsyn": model.predict,
        }
        total_seconds = dict.fromkeys(predictors, 0.0)
        for start_index in range(0, len(timed_texts), round_size):
            round_texts = timed_texts[start_index : start_index + round_size]
            for name, predict_texts in predictors.items():
                total_seconds[name] += measure_seconds(partial(predict_texts, round_texts), device)
    return ((name, len(timed_texts) / seconds) for name, seconds in total_seconds.items())
