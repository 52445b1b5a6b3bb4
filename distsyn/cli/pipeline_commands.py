"""The commands that start, monitor and check jobs. `context.obj` is the entry point that SLURM tasks call."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from distsyn.cli.arguments import (
    ClusterOption,
    JsonOption,
    OutputOption,
    RanksOption,
    RecipeArguments,
    get_default_output_directory,
    select_recipe,
)
from distsyn.cli.stage_commands import parse_stage_command
from distsyn.errors import UserError

DEFAULT_PIPELINE = "pipeline/demo"

app = typer.Typer()


@app.command("pipeline")
def run_pipeline(
    context: typer.Context,
    arguments: RecipeArguments = None,
    output_directory: OutputOption = None,
    world_size: RanksOption = 1,
    cluster_file: ClusterOption = None,
    dry_run: Annotated[bool, Option("--dry-run", description="Only print the jobs and their sbatch scripts.")] = False,
) -> None:
    """Run stages, variants and seeds up to a report, or resume them."""
    from distsyn.pipeline.plan import build_plan, validate_job_arguments
    from distsyn.pipeline.submit import print_dry_run, start_pipeline

    if world_size > 1 and cluster_file:
        raise UserError("--ranks starts local processes, so it cannot be combined with --cluster.")
    named_recipe, overrides = select_recipe(arguments)
    recipe = named_recipe or DEFAULT_PIPELINE
    output_directory = (output_directory or get_default_output_directory(recipe)).resolve()
    plan = build_plan(recipe, overrides, output_directory, cluster_file)
    validate_job_arguments(plan, parse_stage_command)
    if dry_run:
        print_dry_run(plan, output_directory)
        return
    start_pipeline(plan, output_directory, world_size, context.obj)
    if not arguments:
        print("That was sample text. For yours, add: 'stages.shards.settings.inputs=[FILE]' --out DIR", file=sys.stderr)


@app.command("status")
def show_status(
    directory: Annotated[Path, Argument(description="The output directory of a pipeline, a training run or a parse.")],
    as_json: JsonOption = False,
) -> None:
    """Show each job's state, progress, requeue count and first error."""
    from distsyn.pipeline.status import format_status_table
    from distsyn.stages.job_status import list_job_statuses

    statuses = list_job_statuses(directory)
    print(json.dumps({"jobs": [status._asdict() for status in statuses]}) if as_json else format_status_table(statuses))


@app.command("cancel")
def cancel_jobs(directory: Annotated[Path, Argument(description="The output directory of a pipeline.")]) -> None:
    """Stop a pipeline's jobs. Training saves a checkpoint first."""
    from distsyn.pipeline.status import cancel_pipeline

    cancel_pipeline(directory)


@app.command("doctor")
def check_setup(
    context: typer.Context,
    arguments: RecipeArguments = None,
    output_directory: OutputOption = None,
    cluster_file: Annotated[
        str | None, Option("--cluster", metavar="FILE", description="Also check that SLURM can grant these resources.")
    ] = None,
    submit_trial_job: Annotated[
        bool, Option("--job", description="Submit a short job that tests all-reduce, its bandwidth, and requeueing.")
    ] = False,
) -> None:
    """Check this machine and a recipe, and estimate its cost."""
    from distsyn.pipeline.doctor.checks import Doctor

    if submit_trial_job and not cluster_file:
        raise UserError("--job requires --cluster FILE, which specifies the job's resources.")
    recipe, overrides = select_recipe(arguments)
    output_directory = (output_directory or get_default_output_directory(recipe or "any")).resolve()
    doctor = Doctor(overrides, output_directory, cluster_file)
    doctor.check_environment()
    if recipe:
        doctor.check_recipe(recipe, parse_stage_command)
    if submit_trial_job:
        doctor.check_trial_job(context.obj)
    doctor.raise_if_failed()


@app.command("job", hidden=True)
def run_pipeline_job(
    record_path: Annotated[Path, Argument(description="The job's record file in a pipeline directory.")],
    key: Annotated[str, Argument(description="The job's key.")],
    command: Annotated[list[str], Argument(description="The arguments of `distsyn` that run the job's stage.")],
) -> None:
    """Run one job of a pipeline."""
    from distsyn.pipeline.jobs import run_job

    run_job(record_path, key, parse_stage_command(command))


@app.command("probe", hidden=True)
def run_probe(directory: Annotated[Path, Argument(description="Where to write the result.")]) -> None:
    """Run the tasks of `doctor --job`."""
    from distsyn.pipeline.doctor.trial_job import run_trial_task

    run_trial_task(directory)
