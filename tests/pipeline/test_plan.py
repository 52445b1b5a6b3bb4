"""Planning: validation, dotted keys, per-stage resources and `--dry-run`."""

import shlex

import pytest

from distsyn.config.recipes import SHIPPED_RECIPE_DIRECTORY, read_recipe
from distsyn.pipeline.plan import build_plan
from tests.support import run_cli

SHIPPED_PIPELINES = sorted(f"pipeline/{path.stem}" for path in SHIPPED_RECIPE_DIRECTORY.glob("pipeline/*.yaml"))


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("stages.bert.settings.train.epoch=1", "Did you mean 'epochs'"),
        ("stages.bert.settings.data.train=$question", "Did you mean 'questions'"),
        ("stages.shards.seeds=[1]", "`parse` takes no seeds"),
        ("stages.shards.run=pars", "Did you mean 'parse'"),
        ("stages.bert.recipe=null", "The stage bert has no recipe"),
        ("stages.questions.arguments=[$shards, --cont, 4]", "No such option: --cont"),
        ("stages.questions.arguments=[$shards, --help]", "No such option: --help"),
    ],
)
def test_invalid_recipe_is_refused_before_any_job_starts(tmp_path, override, expected_message, capsys):
    assert run_cli("pipeline", "pipeline/demo", override, "--out", tmp_path) == 2
    assert expected_message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", SHIPPED_PIPELINES)
def test_dry_run_of_shipped_pipeline_prints_scripts_with_quoted_paths(tmp_path, recipe, capsys):
    path_overrides = [f"paths.{name}=x" for name in read_recipe(recipe).get("paths", ())]
    output_directory = tmp_path / '=it\'s "$(touch injected)" <b>_'
    options = ["--cluster", "cluster/default", "--dry-run", "--out", output_directory]
    assert run_cli("pipeline", recipe, *path_overrides, *options) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("#SBATCH --array=0-") for line in lines)
    assert {shlex.split(line)[-1] for line in lines if line.startswith("srun ")} == {str(output_directory / "slurm")}
    assert not output_directory.exists()


def test_dotted_keys_give_the_same_plan_as_nested_keys(tmp_path):
    (tmp_path / "nested.yaml").write_text("""
        stages:
          model:
            run: finetune
            recipe: finetune/classification_tiny
            settings: {train: {max_steps: 2}, data: {train: train.csv, dev: overridden.csv}}
            variants: {lr 0.1: {train: {lr: 0.1}}}
            cluster: {sbatch: {mail-type: FAIL}}
    """)
    (tmp_path / "dotted.yaml").write_text("""
        stages:
          model:
            run: finetune
            recipe: finetune/classification_tiny
            settings: {train.max_steps: 2, data.train: train.csv, data.dev: overridden.csv}
            variants: {lr 0.1: {train.lr: 0.1}}
            cluster: {sbatch.mail-type: FAIL}
    """)
    overrides = ["stages.model.settings.data.dev=dev.csv"]
    nested_plan = build_plan(str(tmp_path / "nested.yaml"), overrides, tmp_path, "cluster/default")
    dotted_plan = build_plan(str(tmp_path / "dotted.yaml"), overrides, tmp_path, "cluster/default")
    assert dotted_plan == nested_plan
    (job,) = dotted_plan.jobs
    assert job.variant == "lr 0.1"
    assert dotted_plan.configs[job.key]["data"]["dev"] == "dev.csv"


def test_each_stage_requests_resources_that_suit_it(tmp_path):
    overrides = ["paths.corpus=x", "paths.bank=x", "cluster.sbatch={gres: 'gpu:a100:4', mem-per-gpu: 8G}"]
    plan = build_plan("pipeline/full", overrides, tmp_path, "cluster/default")
    requests = {}
    for stage_name, cluster in plan.clusters.items():
        options = cluster.get_sbatch_options()
        requests[stage_name] = (options.get("gres"), options.get("mem-per-gpu"), options["ntasks-per-node"])
    assert requests["first"] == ("gpu:a100:4", "8G", 4)
    assert requests["bilm"] == ("gpu:a100:8", "8G", 8)
    for stage_name in ("shards", "questions", "bilm tokens", "report"):
        assert requests[stage_name] == (None, None, 1)
