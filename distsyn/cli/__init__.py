"""The command line. Each command imports its implementation when it runs, so that `--help` starts quickly."""

import sys
import time
from typing import Annotated, NoReturn

import typer

from distsyn.cli import model_commands, pipeline_commands, project_commands, triple_commands
from distsyn.cli.stage_commands import build_stage_app
from distsyn.distributed import signals
from distsyn.errors import UserError
from distsyn.stages.launch import StageRequest, launch_stage

USER_ERROR_EXIT_CODE = 2
MAIN_RANK_GRACE_SECONDS = 5


def build_app() -> typer.Typer:
    """Return the application, with a command for each stage in the registry."""
    app = typer.Typer(
        description="From raw text to syntax-aware models, on a laptop or a SLURM cluster.",
        callback=_apply_global_options,
        result_callback=_launch_requested_stage,
        context_settings={"help_option_names": ["-h", "--help"], "obj": main},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command_group in (build_stage_app(), pipeline_commands.app, model_commands.app, project_commands.app):
        app.add_typer(command_group)
    app.add_typer(triple_commands.app, name="triples")
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print(f"distsyn {metadata.version('distsyn')}")
        raise typer.Exit


def _apply_global_options(
    show_version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, description="Show the version and exit."),
    ] = False,
) -> None:
    from distsyn.console import configure_logging

    configure_logging()


def _launch_requested_stage(command_result: StageRequest | None, **global_options: bool) -> None:
    if command_result:
        launch_stage(command_result, main)


def main(argv: list[str] | None = None) -> None:
    """Run the command in `argv`, or in `sys.argv`. Every launcher and every task of a SLURM job calls this."""
    try:
        build_app()(argv, prog_name="distsyn")
    except SystemExit as system_exit:
        if system_exit.code:  # Submitit treats any SystemExit as a failure, even with code 0.
            raise
    except (UserError, OSError) as error:
        _exit_with_error(error)
    except signals.StopRequested as stop_request:
        _exit_after_stop(stop_request)


def _exit_with_error(error: Exception) -> NoReturn:
    from distsyn.distributed.rank_environment import get_rank_info

    if get_rank_info().rank != 0:
        # Rank 0 usually has the same error, and its exit terminates this rank before the message is repeated.
        time.sleep(MAIN_RANK_GRACE_SECONDS)
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(USER_ERROR_EXIT_CODE)


def _exit_after_stop(stop_request: signals.StopRequested) -> NoReturn:
    from distsyn.distributed import slurm_job
    from distsyn.distributed.rank_environment import get_rank_info

    if get_rank_info().rank != 0:
        sys.exit(0)  # After a nonzero exit, srun would kill rank 0 before it requeues the job.
    if stop_request.requeue and slurm_job.is_inside_job():
        slurm_job.requeue_job()
    else:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
    sys.exit(signals.STOPPED_EXIT_CODE)
