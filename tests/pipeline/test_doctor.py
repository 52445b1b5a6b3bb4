import re

import pytest

from distsyn.config.recipes import load_config
from distsyn.stages.parse import ParseStage
from distsyn.stages.pretrain import PretrainStage
from tests.support import DISTSYN, run_cli, run_subprocess

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hide_slurm")]


def list_file_sizes(directory):
    return [path.stat().st_size for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("stage_name", "size_override"), [("finetune", "embedder.width=2000"), ("pretrain", "model.scratch.width=256")]
)
def test_doctor_estimates_the_bytes_and_files_of_a_run(tmp_path, stage_name, size_override, request, capsys):
    run_directory = tmp_path / "run"
    arguments = [*request.getfixturevalue(stage_name)[1:], size_override, "train.max_steps=4"]
    arguments += ["train.eval_every_steps=2", "--out", run_directory]
    assert run_cli("doctor", *arguments) == 0
    assert not run_directory.exists()
    match = re.search(r"writing ([\d.]+) MB in (\d+) files", capsys.readouterr().out)

    assert run_cli(stage_name, *arguments) == 0
    file_sizes = list_file_sizes(run_directory)
    assert float(match[1]) == pytest.approx(sum(file_sizes) / 1e6, rel=0.3)
    assert int(match[2]) == pytest.approx(len(file_sizes), rel=0.3)


def test_parse_estimate_matches_the_bytes_and_files_of_the_shards(tmp_path):
    estimate = ParseStage().estimate_cost(load_config(ParseStage.config_class, "parse/builtin", ["workers=1"]))
    run_subprocess(DISTSYN, "parse", "workers=1", "--out", tmp_path)
    file_sizes = list_file_sizes(tmp_path)
    assert estimate.output_bytes == pytest.approx(sum(file_sizes), rel=0.3)
    assert estimate.file_count == pytest.approx(len(file_sizes), rel=0.3)


def test_gpu_memory_estimate_grows_linearly_with_the_batch_size_and_ignores_accumulation(pretrain):
    def estimate_peak_bytes(*overrides):
        config = load_config(PretrainStage.config_class, pretrain[1], [*pretrain[2:], "train.max_steps=1", *overrides])
        return PretrainStage().estimate_cost(config).peak_gpu_bytes

    small, medium, large = (estimate_peak_bytes(f"train.batch_size={size}") for size in (20, 40, 60))
    assert small < medium
    assert large - medium == pytest.approx(medium - small, rel=0.2)
    assert estimate_peak_bytes("train.batch_size=60", "train.micro_batch_size=20") == pytest.approx(large, rel=0.2)


def test_doctor_names_a_missing_model_and_continues(tmp_path, relations, capsys):
    assert run_cli("doctor", "pipeline/dse_table5", f"paths.ddi={relations['train']}", "--out", tmp_path) == 2
    output = capsys.readouterr().out
    assert "13 jobs" in output
    assert output.count("distsyn download dmis-lab/biobert") == 2
