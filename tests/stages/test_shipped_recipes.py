"""Every shipped fine-tuning recipe runs, with small models in place of its own."""

import json

import pytest

from distsyn.config.recipes import SHIPPED_RECIPE_DIRECTORY, load_config
from distsyn.stages.finetune import FinetuneConfig
from tests.support import (
    FP32_ON_CPU,
    TINY_BILM,
    generate_relation_records,
    run_cli,
    write_json_records,
    write_task_file,
)

RECIPES = sorted(
    str(path.relative_to(SHIPPED_RECIPE_DIRECTORY).with_suffix(""))
    for path in SHIPPED_RECIPE_DIRECTORY.glob("finetune/**/*.yaml")
    if "dependency" not in path.name
)


@pytest.fixture(scope="module")
def pretrained_paths(tmp_path_factory, tiny_transformer, text_file):
    """Pretrained files for each embedder kind."""
    bilm_directory = tmp_path_factory.mktemp("bilm")
    overrides = [f"data.train={text_file}", *TINY_BILM, "train.max_steps=1"]
    assert run_cli("pretrain", "pretrain/bilm_tiny", *overrides, "--out", bilm_directory) == 0
    vectors_path = tmp_path_factory.mktemp("vectors") / "glove.txt"
    vectors_path.write_text("cat 1 2 3\n. . . 0 1 0\ndog 3 2 1\n")
    return {"vectors": vectors_path, "bilm": bilm_directory, "transformer": tiny_transformer("bert")}


def build_small_model_overrides(config, pretrained_paths):
    overrides = [f"encoder.{name}=7" for name in ("hidden_size", "relation_size") if hasattr(config.encoder, name)]
    for name in ("model", "path"):
        if getattr(config.embedder, name, None):
            overrides.append(f"embedder.{name}={pretrained_paths[config.embedder.kind]}")
    if getattr(config.task, "language_model", None):
        overrides.append(f"task.language_model={pretrained_paths['transformer']}")
    return overrides


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_and_its_saved_model_reproduces_its_score(tmp_path, pretrained_paths, recipe, capsys):
    config = load_config(FinetuneConfig, recipe)
    train_path = write_task_file(config.task.kind, tmp_path, 12)
    test_path = write_task_file(config.task.kind, tmp_path, 6, seed=1)
    overrides = build_small_model_overrides(config, pretrained_paths)
    overrides += [
        f"data.train={train_path}",
        f"data.test={test_path}",
        "parser.kind=rule",
        "train.max_steps=2",
        *FP32_ON_CPU,
    ]
    assert run_cli("finetune", recipe, *overrides, "--out", tmp_path / "run") == 0
    assert run_cli("evaluate", tmp_path / "run", test_path, "device=cpu", "--json") == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "run/results.json").read_text())["test"]


def add_flat_tree(record):
    words = record["text"].split()
    return record | {"words": words, "heads": [0] + [1] * (len(words) - 1), "relations": ["r"] * len(words)}


@pytest.mark.parametrize("trees", ["chain", "random", "shuffled", "gold"])
def test_tree_control_changes_the_model_and_applies_in_prediction(tmp_path, finetune, relations, trees, capsys):
    paths = {
        split: write_json_records(tmp_path / f"{split}.jsonl", map(add_flat_tree, generate_relation_records(12, seed)))
        for seed, split in enumerate(relations)
    }
    command = [*finetune, *(f"data.{split}={path}" for split, path in paths.items()), "train.max_steps=1"]
    control_run = tmp_path / "control"
    parser_run = tmp_path / "parser"
    assert run_cli(*command, f"trees={trees}", "--out", control_run) == 0
    assert run_cli(*command, "--out", parser_run) == 0
    assert run_cli("predict", control_run, paths["test"], "device=cpu") == 0
    control_predictions = (control_run / "predictions.jsonl").read_text()
    assert capsys.readouterr().out == control_predictions
    assert control_predictions != (parser_run / "predictions.jsonl").read_text()
    if trees == "gold":
        assert run_cli("predict", control_run, relations["test"]) == 2
        assert "test.jsonl:1: trees=gold needs" in capsys.readouterr().err
