"""A pipeline repeats no finished job, and reuses no result whose input was redone or changed."""

import json
import os
import shutil
from pathlib import Path

import pytest

from distsyn.stages.job_status import list_job_statuses
from tests.support import run_cli

RECIPE = """
stages:
  first: {run: uppercase, settings: {source: source.txt, suffix: 1}}
  second: {run: uppercase, settings: {source: $first/text.txt, suffix: 2}}
  third: {run: uppercase, settings: {source: $second/text.txt, suffix: 3}}
  independent: {run: uppercase, settings: {source: other.txt}}
"""


@pytest.fixture
def start_pipeline(register_uppercase_stage, started_commands):
    """Finish the pipeline once. Returns a function that starts it again and returns the names of the jobs it ran."""

    def start_again(*overrides, expected_exit_code=0):
        started_commands.clear()
        assert run_cli("pipeline", "pipeline.yaml", *overrides, "--out", "run") == expected_exit_code
        return [Path(command[-1]).name for command in started_commands]

    Path("pipeline.yaml").write_text(RECIPE)
    Path("other.txt").write_text("other")
    assert start_again() == ["first", "second", "third", "independent"]
    return start_again


def get_states():
    return [status.state for status in list_job_statuses(Path("run"))]


def test_finished_jobs_do_not_run_again(start_pipeline):
    assert start_pipeline() == []


@pytest.mark.parametrize("deleted_path", ["run/first", "run/first/text.txt"])
def test_redone_job_reruns_all_of_its_dependents_and_nothing_else(start_pipeline, deleted_path):
    Path("source.txt").write_text("new")
    Path(deleted_path).rename("deleted")
    assert start_pipeline() == ["first", "second", "third"]
    assert Path("run/third/text.txt").read_text() == "NEW123"
    assert start_pipeline() == []


def test_stale_output_is_archived_with_the_users_files(start_pipeline, capsys):
    Path("run/third/notes.txt").write_text("notes")
    shutil.rmtree("run/second")
    assert start_pipeline() == ["second", "third"]
    assert Path("run/jobs/stale/2/third/notes.txt").read_text() == "notes"
    assert "third is stale" in capsys.readouterr().err


def test_dependents_that_were_omitted_while_their_input_was_redone_are_stale(start_pipeline):
    shutil.rmtree("run/first")
    assert start_pipeline("stages.second=null", "stages.third=null") == ["first"]
    assert start_pipeline() == ["second", "third"]


def test_dependents_are_not_reported_as_done_if_the_redone_job_fails(start_pipeline):
    shutil.rmtree("run/first")
    Path("source.txt").unlink()
    assert start_pipeline(expected_exit_code=2) == ["first"]
    assert get_states() == ["failed", "skipped", "skipped", "done"]


def test_changed_settings_invalidate_dependents_until_the_job_is_redone(start_pipeline):
    override = "stages.first.settings.suffix=0"
    assert start_pipeline(override, expected_exit_code=2) == ["first"]
    assert get_states() == ["failed", "skipped", "skipped", "done"]
    shutil.rmtree("run/first")
    assert start_pipeline(override) == ["first", "second", "third"]
    assert Path("run/third/text.txt").read_text() == "OLD023"


def test_reverting_rejected_settings_restores_the_finished_jobs(start_pipeline):
    start_pipeline("stages.first.settings.suffix=0", expected_exit_code=2)
    assert start_pipeline() == []


def test_changed_input_of_a_finished_job_is_refused_even_with_the_same_size_and_mtime(start_pipeline, capsys):
    stat = Path("source.txt").stat()
    Path("source.txt").write_text("new")
    os.utime("source.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert start_pipeline(expected_exit_code=2) == []
    assert "The finished job first is stale" in capsys.readouterr().err


def test_deleted_input_of_a_finished_job_changes_nothing(start_pipeline):
    Path("source.txt").unlink()
    assert start_pipeline() == []


def test_pipeline_without_generations_resumes_and_invalidates(start_pipeline):
    Path("run/jobs/generations.json").unlink()  # Earlier releases wrote no such file.
    assert start_pipeline() == []
    Path("run/jobs/generations.json").unlink()
    shutil.rmtree("run/second")
    assert start_pipeline() == ["second", "third"]


def test_dry_run_lists_stale_jobs_and_moves_nothing(start_pipeline, capsys):
    shutil.rmtree("run/second")
    capsys.readouterr()
    assert start_pipeline("--dry-run") == []
    assert "# 'third', after ['second']" in capsys.readouterr().out
    assert Path("run/third/text.txt").exists()


def test_users_directory_with_the_name_of_a_new_stage_is_untouched(start_pipeline):
    Path("run/notes").mkdir()
    Path("run/notes/text.txt").write_text("notes")
    for _ in range(2):
        start_pipeline("stages.notes={run: uppercase, settings: {source: $first/text.txt}}", expected_exit_code=2)
        assert Path("run/notes/text.txt").read_text() == "notes"


@pytest.mark.parametrize("pattern", ["*.fate.json", "launches.json", "generations.json"])
def test_damaged_record_is_named(start_pipeline, pattern, capsys):
    path = next(Path("run/jobs").glob(pattern))
    path.write_text('{"state": []}')
    start_pipeline(expected_exit_code=2)
    assert f"{path.name} is damaged" in capsys.readouterr().err


@pytest.mark.usefixtures("register_uppercase_stage")
@pytest.mark.parametrize("name", ["pipeline.json", "jobs/launches.json", "slurm/pretrain.sh", "first/text.txt"])
def test_output_directory_with_the_users_files_is_refused(name, capsys):
    user_file = Path("run", name)
    user_file.parent.mkdir(parents=True)
    user_file.write_text(json.dumps({"jobs": []}))
    Path("pipeline.yaml").write_text(RECIPE)
    assert run_cli("pipeline", "pipeline.yaml", "--out", "run") == 2
    assert Path(name).parts[0] in capsys.readouterr().err
    assert [path for path in Path("run").rglob("*") if path.is_file()] == [user_file]
