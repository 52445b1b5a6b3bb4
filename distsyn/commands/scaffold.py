"""`distsyn init`: creates editable copies of the shipped recipes and launch scripts."""

import os
import shutil
from pathlib import Path

from distsyn.config.recipes import SHIPPED_RECIPE_DIRECTORY
from distsyn.console import log
from distsyn.errors import UserError
from distsyn.storage.atomic import create_output_directory
from distsyn.storage.output_paths import check_output_path

COPIED_DIRECTORY_NAMES = ("configs", "slurm", "launch")


def copy_project_files(project_directory: Path) -> None:
    """Copy the recipes and scripts into `project_directory`, which may exist but must not have any of them."""
    check_output_path(project_directory)
    for name in COPIED_DIRECTORY_NAMES:
        if os.path.lexists(project_directory / name):
            raise UserError(f"{project_directory / name} already exists. Move it, or pass a different directory.")
    for name in COPIED_DIRECTORY_NAMES:
        source_directory = SHIPPED_RECIPE_DIRECTORY.parent / name
        with create_output_directory(project_directory / name) as temporary_directory:
            shutil.copytree(
                source_directory, temporary_directory, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
            )
    log.info(
        f"Created {', '.join(COPIED_DIRECTORY_NAMES)} in {project_directory}. In that directory, a recipe name such as "
        "pretrain/bert_tiny refers to the copy."
    )
