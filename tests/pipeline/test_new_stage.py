"""One new file and one registry line give a stage a command, a place in pipelines, `status` and `doctor`."""

from pathlib import Path

import pytest

from distsyn.stages.base import Stage
from distsyn.stages.job_status import JobStatus, list_job_statuses
from distsyn.stages.registry import STAGES
from tests.support import run_cli

pytestmark = pytest.mark.usefixtures("register_uppercase_stage", "hide_slurm")


@pytest.mark.parametrize("name", list(STAGES))
def test_every_registry_entry_loads_a_stage(name):
    assert isinstance(STAGES[name].load_stage(), Stage)


def test_new_stage_has_a_command(capsys):
    assert run_cli("--help") == 0
    assert "Convert text to upper case." in capsys.readouterr().out
    assert run_cli("uppercase", "source=source.txt", "suffix=!", "--out", "result") == 0
    assert Path("result/text.txt").read_text() == "OLD!"


def test_new_stage_is_validated_before_submission(capsys):
    assert run_cli("uppercase", "source=absent.txt", "--cluster", "cluster/default", "--out", "result") == 2
    assert "absent.txt does not exist" in capsys.readouterr().err


def test_new_stage_runs_in_a_pipeline_and_reports_progress(started_commands):
    Path("pipeline.yaml").write_text("""
        stages:
          first: {run: uppercase, settings: {source: source.txt}}
          second: {run: uppercase, settings: {source: $first/absent.txt}}
    """)
    assert run_cli("pipeline", "pipeline.yaml", "--out", "pipeline") == 2
    first_status, second_status = list_job_statuses(Path("pipeline"))
    assert first_status == JobStatus("first", "done")
    assert (second_status.state, second_status.progress) == ("failed", "Converting: 25%")


def test_doctor_selects_and_estimates_the_new_stage(capsys):
    Path("recipe.yaml").write_text("source: source.txt")
    assert run_cli("doctor", "recipe.yaml") == 0
    assert "About 0:00:01 on this machine" in capsys.readouterr().out
