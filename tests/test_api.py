"""The public Python API for prediction."""

import json
import tracemalloc

import pytest

import distsyn
from distsyn.inference import predictor
from tests.support import (
    FP32_ON_CPU,
    generate_relation_records,
    run_cli,
    write_json_records,
    write_task_file,
)

WORD_INPUTS = ({"text": "A cat sees.", "word": "sees"}, {"words": ["A", "cat", "sees", "."], "index": 2})
# For each task, a shorthand input and the record that it is equivalent to.
EQUIVALENT_INPUTS = {
    "classification": ("A cat sees.", {"text": "A cat sees."}),
    "nli": (("A cat.", "A dog."), {"premise": "A cat.", "hypothesis": "A dog."}),
    "completion": ("A ___ sees. A. cat B. old dog", {"question": "A ___ sees.", "options": ["cat", "old dog"]}),
    "relation": (
        {"text": "A cat sees", "head": "A", "tail": "cat"},
        {"text": "A cat sees", "head": [0, 1], "tail": [2, 5]},
    ),
    "factuality": WORD_INPUTS,
    "srl": WORD_INPUTS,
}
FRENCH_TEXT = "Le chat dort dans la maison pendant que les enfants jouent dans le jardin avec leurs amis."


def train_model(directory, task_kind):
    overrides = [
        f"data.train={write_task_file(task_kind, directory, 12)}",
        "parser.kind=rule",
        "train.max_steps=1",
        *FP32_ON_CPU,
    ]
    assert run_cli("finetune", f"finetune/{task_kind}_tiny", *overrides, "--out", directory / "run") == 0
    return directory / "run"


@pytest.mark.parametrize("task_kind", EQUIVALENT_INPUTS)
def test_shorthand_input_gives_the_same_prediction_as_its_record(tmp_path, task_kind, capsys):
    run_directory = train_model(tmp_path, task_kind)
    model = distsyn.load(run_directory, "device=cpu")
    shorthand_input, record = EQUIVALENT_INPUTS[task_kind]
    (prediction,) = model.predict([shorthand_input])
    assert model.predict([record]) == [prediction]
    assert ("probabilities" in prediction) == (task_kind != "factuality")
    if task_kind != "srl":
        assert (
            run_cli("predict", run_directory, write_json_records(tmp_path / "new.jsonl", [record]), "device=cpu") == 0
        )
        assert json.loads(capsys.readouterr().out) == prediction
    with pytest.raises(distsyn.UserError, match="input:1: "):
        model.predict([shorthand_input, {}])


@pytest.mark.slow
def test_prediction_memory_does_not_grow_with_file_size(tmp_path, monkeypatch):
    run_directory = train_model(tmp_path, "relation")
    monkeypatch.setattr(predictor, "PREDICTION_CHUNK_SIZE", 50)
    monkeypatch.setattr("distsyn.data.mentions.OFFSET_SAMPLE_RECORDS", 50)
    peak_bytes = []
    for record_count in (100, 1000):
        data_path = write_json_records(tmp_path / "new.jsonl", generate_relation_records(record_count))
        lines = predictor.predict_file(run_directory, data_path, [], as_input=False)
        tracemalloc.start()
        assert sum(1 for _ in lines) == record_count
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 2 * peak_bytes[0]


def test_parse_refuses_text_in_another_language():
    with pytest.raises(distsyn.UserError, match=r"parser\.kind=stanza parser\.lang=fr"):
        distsyn.parse([FRENCH_TEXT])
    assert distsyn.parse([FRENCH_TEXT], check_language=False)[0]
