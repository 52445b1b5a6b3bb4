"""Saved models: prediction, evaluation, portability and safe loading."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import PROJECT_ROOT, RuleParser, read_json_records, run_cli, run_subprocess, write_json_records

RESTRICTED_CLI_SCRIPT = """
import pickle, sys, torch
sys.modules.update(deepspeed=None, ray=None, submitit=None)
from tests.support import main
import transformers.models.bert.modeling_bert
def refuse_unpickling(*arguments, **keywords):
    raise SystemExit("unpickled")
torch.load = pickle.load = pickle.loads = refuse_unpickling
main(sys.argv[1:])
"""
RETAINED_MEMORY_SCRIPT = """
import sys, distsyn, tests.support
def count_resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 // 10**6
distsyn.load(sys.argv[1], "device=cpu").predict([{"text": "cat sees dog", "head": "cat", "tail": "dog"}])
distsyn.parse(["The cat sees a dog."], device="cpu")
initial_megabytes = count_resident_megabytes()
buffer = b"x" * 200_000_000
del buffer
print(count_resident_megabytes() - initial_megabytes)
"""


@pytest.fixture(scope="module")
def bert_run(tmp_path_factory, pretrain):
    run_directory = tmp_path_factory.mktemp("bert")
    assert run_cli(*pretrain, "train.max_steps=4", "--out", run_directory) == 0
    return run_directory


@pytest.fixture(scope="module")
def transformer_command(finetune, bert_run):
    command = [argument for argument in finetune if not argument.startswith("embedder.")]
    return [*command, "embedder.kind=transformer", f"embedder.model={bert_run}", "train.epochs=1"]


@pytest.fixture(scope="module")
def frozen_run(tmp_path_factory, transformer_command):
    run_directory = tmp_path_factory.mktemp("frozen")
    assert run_cli(*transformer_command, "embedder.freeze=true", "task.blind=thing", "--out", run_directory) == 0
    return run_directory


@pytest.fixture
def model_copy(tmp_path, frozen_run):
    return shutil.copytree(frozen_run / "model", tmp_path / "model")


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, changes):
    path.write_text(json.dumps(read_json(path) | changes))


def test_pretrained_model_loads_in_transformers_with_tied_trained_weights(bert_run):
    model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        bert_run / "model", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    for name, tensor in load_file(bert_run / "checkpoints/step-00000004/model.safetensors").items():
        assert torch.equal(model.state_dict()[name.removeprefix("transformer.network.")], tensor)
    assert transformers.AutoTokenizer.from_pretrained(bert_run / "model").tokenize("The cat") == ["the", "cat"]


def test_frozen_transformer_keeps_its_pretrained_weights(bert_run, frozen_run):
    name = "encoder.layer.0.output.dense.weight"
    pretrained_weights = load_file(bert_run / "model/model.safetensors")
    finetuned_weights = load_file(frozen_run / "model/model.safetensors")
    assert torch.equal(pretrained_weights[f"bert.{name}"], finetuned_weights[f"embedder.transformer.network.{name}"])


@pytest.mark.slow
def test_moved_model_predicts_the_same_in_a_new_process_and_runs_no_code(tmp_path, model_copy, frozen_run, relations):
    assert {path.suffix for path in model_copy.iterdir()} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in model_copy.iterdir()}) == 1
    (model_copy / "custom.py").write_text("raise SystemExit('ran')")
    auto_map = {"AutoConfig": "custom.C", "AutoModel": "custom.M", "AutoTokenizer": ["custom.T", "custom.T"]}
    for name in ("config.json", "tokenizer_config.json"):
        update_json(model_copy / name, {"auto_map": auto_map})
    embedder_values = read_json(model_copy / "distsyn.json")["embedder"]
    update_json(model_copy / "distsyn.json", {"embedder": embedder_values | {"model": str(tmp_path / "deleted")}})

    command = [sys.executable, "-c", RESTRICTED_CLI_SCRIPT, "predict", model_copy, relations["test"], "device=cpu"]
    assert run_subprocess(*command, cwd=PROJECT_ROOT) == (frozen_run / "predictions.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_python_api_does_not_change_the_allocator(frozen_run):
    assert int(run_subprocess(sys.executable, "-c", RETAINED_MEMORY_SCRIPT, frozen_run, cwd=PROJECT_ROOT)) < 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"relations": ["one"]}, "model.safetensors"),
        ({"format_version": 99}, "Upgrade distsyn"),
        ({"parser_fingerprint": "other"}, "another parser"),
        ({"task": {"kind": "relation", "labels": 3}}, "distsyn.json"),
    ],
)
def test_inconsistent_model_card_is_refused(model_copy, relations, changes, message, capsys):
    update_json(model_copy / "distsyn.json", changes)
    assert run_cli("predict", model_copy, relations["test"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, b"", b'{"a": ', b"{}", b"[]"], ids=str)
@pytest.mark.parametrize("name", ["distsyn.json", "model.safetensors", "config.json", "tokenizer.json"])
def test_error_names_a_missing_or_damaged_model_file(model_copy, relations, name, content, capsys):
    if content is None:
        (model_copy / name).unlink()
    else:
        (model_copy / name).write_bytes(content)
    assert run_cli("predict", model_copy, relations["test"]) == 2
    assert name in capsys.readouterr().err


def test_evaluate_reproduces_the_run_metrics_from_cached_trees(frozen_run, relations, capsys, monkeypatch):
    monkeypatch.setattr(RuleParser, "tokenize", None)
    assert run_cli("evaluate", frozen_run, relations["test"], "device=cpu", "--json") == 0
    assert json.loads(capsys.readouterr().out) == read_json(frozen_run / "results.json")["test"]


@pytest.mark.parametrize("label", ["", -1])
def test_unlabelled_examples_are_predicted_but_not_scored(tmp_path, finetune, relations, label, capsys):
    records = [record | {"label": label} for record in read_json_records(relations["test"])[:10]]
    unlabelled_path = write_json_records(tmp_path / "new.jsonl", records)
    run_directory = tmp_path / "run"
    assert run_cli(*finetune, "train.max_steps=1", f"data.test={unlabelled_path}", "--out", run_directory) == 0
    assert list(read_json(run_directory / "results.json")) == ["dev"]
    assert run_cli("predict", run_directory, unlabelled_path, "device=cpu") == 0
    assert capsys.readouterr().out == (run_directory / "predictions.jsonl").read_text()
    assert run_cli("evaluate", run_directory, unlabelled_path) == 2
    assert "new.jsonl:1: this example has no label" in capsys.readouterr().err


def test_evaluate_refuses_a_file_whose_labels_are_all_unseen(tmp_path, frozen_run, relations, capsys):
    records = [record | {"label": "eats"} for record in read_json_records(relations["test"])[:3]]
    assert run_cli("evaluate", frozen_run, write_json_records(tmp_path / "new.jsonl", records)) == 2
    assert "'hunts', 'none'" in capsys.readouterr().err


def test_inspect_describes_a_run_and_its_model(frozen_run, capsys):
    assert run_cli("inspect", frozen_run, "--json") == 0
    assert run_cli("inspect", frozen_run / "model", "--json") == 0
    run_summary, model_summary = map(json.loads, capsys.readouterr().out.splitlines())
    assert (run_summary["complete"], run_summary["latest"]["step"], run_summary["test"]["examples"]) == (True, 6, 277)
    assert model_summary["task"]["labels"] == ["hunts", "none"]


def test_pretraining_continues_from_a_run(tmp_path, pretrain, bert_run):
    overrides = [f"model.init={bert_run}", "train.max_steps=1", "train.lr=1e-9", "seed=5"]
    assert run_cli(*pretrain, *overrides, "--out", tmp_path) == 0
    assert read_json(tmp_path / "results.json")["dev"] == pytest.approx(read_json(bert_run / "results.json")["dev"])


def test_bf16_model_reproduces_its_metrics(tmp_path, transformer_command, relations, capsys):
    assert run_cli(*transformer_command, "encoder.fusion=gate", "train.precision=bf16", "--out", tmp_path) == 0
    assert run_cli("evaluate", tmp_path, relations["test"], "device=cpu", "--json") == 0
    assert json.loads(capsys.readouterr().out) == read_json(tmp_path / "results.json")["test"]
