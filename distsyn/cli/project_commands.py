"""The commands that set up a project: recipes, scripts, models and datasets."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from distsyn.errors import UserError

app = typer.Typer()


@app.command("recipes")
def list_recipes(
    prefix: Annotated[str, Argument(description="List only the names that start with this, such as `finetune`.")] = "",
) -> None:
    """List the shipped recipes, each with its description."""
    from distsyn.config.recipes import SHIPPED_RECIPE_DIRECTORY

    descriptions = {}
    for path in sorted(SHIPPED_RECIPE_DIRECTORY.rglob("*.yaml")):
        name = path.relative_to(SHIPPED_RECIPE_DIRECTORY).with_suffix("").as_posix()
        if name.startswith(prefix):
            first_line = path.read_text(encoding="utf-8").partition("\n")[0]
            descriptions[name] = first_line.lstrip("# ") if first_line.startswith("#") else ""
    if not descriptions:
        raise UserError(f"No shipped recipe's name starts with {prefix!r}. Run `distsyn recipes` to list them all.")
    name_column_width = max(map(len, descriptions))
    for name, description in descriptions.items():
        print(f"{name:<{name_column_width}}  {description}")


@app.command("download")
def download_resources(
    names: Annotated[
        list[str],
        Argument(description="Hugging Face model names, stanza:LANG[:PACKAGE], ud-ewt, ddi or universal-propositions."),
    ],
    datasets_directory: Annotated[
        Path, Option("--out", description="The directory in which each dataset gets a subdirectory.")
    ] = Path("data"),
) -> None:
    """Download datasets, and models for nodes without network access."""
    from distsyn.commands.download import download_resource

    for name in names:
        download_resource(name, datasets_directory)


@app.command("init")
def initialize_project(directory: Annotated[Path, Argument(description="The project directory.")]) -> None:
    """Write editable copies of configs/, slurm/ and launch/."""
    from distsyn.commands.scaffold import copy_project_files

    copy_project_files(directory)
