"""Pipelines of real stages, with their jobs in this process."""

import json
import shutil

import pytest
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from distsyn.config.recipes import apply_overrides
from distsyn.stages.job_status import JobStatus, list_job_statuses
from tests.support import TINY_BERT, TINY_DSE, RuleParser, run_cli

SPECIAL_CHARACTER_NAME = '=it\'s "$(touch injected)" <b>_%'


def write_sweep_recipe(path, split_paths, variants):
    data_overrides = [f"data.{split}={split_path}" for split, split_path in split_paths.items()]
    stage = {
        "run": "finetune",
        "recipe": "finetune/relation_tiny",
        "settings": apply_overrides({}, [*data_overrides, *TINY_DSE, "train.max_steps=2"]),
        "seeds": [0, 1],
        "variants": variants,
    }
    path.write_text(yaml.safe_dump({"stages": {"Task": stage, "report": {"run": "report"}}}, sort_keys=False))
    return path


def get_stage_names(commands):
    return [command[0] for command in commands]


@pytest.mark.slow
def test_sweep_shares_one_parse_keeps_few_models_and_reruns_only_missing_jobs(
    tmp_path, relations, started_commands, monkeypatch, capsys
):
    parsed_counts = []
    annotate = RuleParser.annotate

    def count_and_annotate(parser, sentences):
        parsed_counts.append(len(sentences))
        annotate(parser, sentences)

    monkeypatch.setattr(RuleParser, "annotate", count_and_annotate)
    monkeypatch.setenv("DISTSYN_CACHE", str(tmp_path / "cache"))
    pipeline_path = tmp_path / SPECIAL_CHARACTER_NAME
    variants = {"Base": None, "Twin": {}, SPECIAL_CHARACTER_NAME: {"data": {"dev": "missing.jsonl"}}}
    recipe = write_sweep_recipe(tmp_path / "sweep.yaml", relations, variants)
    assert run_cli("pipeline", recipe, "--out", pipeline_path) == 2
    assert get_stage_names(started_commands) == ["finetune"] * 4 + ["report"]
    assert [status.state for status in list_job_statuses(pipeline_path)] == ["done"] * 4 + ["failed"] * 2 + ["done"]
    capsys.readouterr()
    assert run_cli("status", pipeline_path) == 0
    assert "missing.jsonl does not exist" in capsys.readouterr().out
    assert "missing.jsonl does not exist" in (pipeline_path / "report/report.html").read_text()

    started_commands.clear()
    write_sweep_recipe(recipe, relations, variants | {SPECIAL_CHARACTER_NAME: {"trees": "chain"}})
    for _ in range(2):
        assert run_cli("pipeline", recipe, "--out", pipeline_path) == 0
    assert get_stage_names(started_commands) == ["finetune"] * 2 + ["report"]
    assert sum(parsed_counts) == 42 + 277 + 277
    assert [path.parts[-3] for path in pipeline_path.rglob("*.safetensors")] == ["seed-0"] * 2
    page = (pipeline_path / "report/report.html").read_text()
    assert "<b>_" not in page
    assert "missing" not in page
    assert page.count("<img") == 3
    assert "<svg" in page

    run_directories = sorted(pipeline_path.glob("Task/*/seed-*"))
    assert run_cli("report", *run_directories, "--baseline", "Base", "--out", tmp_path / "standalone") == 0
    pipeline_row = (pipeline_path / "report/table.csv").read_text().splitlines()[1]
    standalone_row = (tmp_path / "standalone/table.csv").read_text().splitlines()[1]
    assert pipeline_row.split(",")[1:] == standalone_row.split(",")[1:]
    events = EventAccumulator(str(pipeline_path / "Task/Base/seed-1/tensorboard")).Reload()
    assert {"_hparams_/session_start_info", "final/test_f1"} <= set(events.Tags()["tensors"])
    assert run_cli("predict", pipeline_path / "Task/Base/seed-1", relations["test"]) == 2
    assert "kept only its results" in capsys.readouterr().err


@pytest.mark.slow
def test_run_is_never_reported_under_other_settings(tmp_path, relations, started_commands):
    recipe = write_sweep_recipe(tmp_path / "sweep.yaml", relations, {"A": {"trees": "chain"}, "B": {"trees": "random"}})
    command = ["pipeline", recipe, "stages.Task.seeds=[0]", "--out", tmp_path / "run"]
    assert run_cli(*command) == 0
    write_sweep_recipe(recipe, relations, {"A": {"trees": "random"}, "B": {"trees": "chain"}})
    assert run_cli(*command) == 2
    assert (tmp_path / "run/report/table.md").read_text().count("results for other settings") == 2
    assert list_job_statuses(tmp_path / "run/Task/A/seed-0") == [JobStatus("seed-0", "done")]


def test_job_whose_dependency_fails_is_skipped_with_the_reason(tmp_path, started_commands):
    stages = {
        "bert": {"run": "pretrain", "recipe": "pretrain/bert_tiny", "settings": {"data.train": "nowhere"}},
        "next": {"run": "finetune", "recipe": "finetune/completion_demo", "settings": {"embedder.model": "$bert"}},
    }
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    assert run_cli("pipeline", tmp_path / "pipeline.yaml", "--out", tmp_path / "run") == 2
    assert get_stage_names(started_commands) == ["pretrain"]
    assert list_job_statuses(tmp_path / "run")[1] == JobStatus("next", "skipped", note="It depends on bert.")


@pytest.mark.slow
def test_changed_data_of_a_finished_job_is_refused_but_deleted_data_is_not(
    tmp_path, relations, started_commands, capsys
):
    lines = relations["test"].read_text().splitlines(keepends=True)
    test_path = tmp_path / "test.jsonl"
    test_path.write_text("".join(lines[:20]))
    recipe = write_sweep_recipe(tmp_path / "sweep.yaml", relations | {"test": test_path}, {})
    command = ["pipeline", recipe, "stages.report=null", "stages.Task.seeds=[0]", "--out", tmp_path / "run"]
    assert run_cli(*command) == 0
    test_path.write_text("".join(lines[:21]))
    assert run_cli(*command) == 2
    assert "data.test" in capsys.readouterr().err
    test_path.unlink()
    assert run_cli(*command) == 0
    assert get_stage_names(started_commands) == ["finetune"]


@pytest.mark.slow
def test_redone_pretraining_repeats_tokenization_and_finetuning(tmp_path, relations, text_file, started_commands):
    corpus_path = shutil.copy(text_file, tmp_path)
    finetuning_overrides = [f"data.train={relations['train']}", "parser.kind=rule", "train.max_steps=1"]
    stages = {
        "bert": {
            "run": "pretrain",
            "recipe": "pretrain/bert_tiny",
            "settings": apply_overrides({}, [f"data.train={corpus_path}", *TINY_BERT, "train.max_steps=1"]),
            "prepare": {},
        },
        "model": {
            "run": "finetune",
            "recipe": "finetune/relation_tiny",
            "settings": apply_overrides({}, [*finetuning_overrides, "embedder={kind: transformer, model: $bert}"]),
        },
    }
    (tmp_path / "pipeline.yaml").write_text(json.dumps({"stages": stages}))
    command = ["pipeline", tmp_path / "pipeline.yaml", "--out", tmp_path / "run"]
    assert run_cli(*command) == 0
    original_identity = (tmp_path / "run/model/run.json").read_text()

    (tmp_path / text_file.name).write_text(text_file.read_text().replace("cat", "mouse"))
    assert run_cli(*command) == 2
    shutil.rmtree(tmp_path / "run/bert")
    assert run_cli(*command) == 0
    assert get_stage_names(started_commands) == ["prepare", "pretrain", "finetune"] * 2
    assert (tmp_path / "run/model/run.json").read_text() != original_identity
