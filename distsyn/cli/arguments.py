"""Arguments and options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

from distsyn.errors import UserError

# Typer does not look through `type` aliases, so these are plain assignments.
RecipeArguments = Annotated[
    list[str] | None,
    Argument(
        metavar="[RECIPE] [KEY=VALUE]...",
        description="A YAML file or the name of a shipped recipe (see `distsyn recipes`), then any overrides.",
    ),
]
OverrideArguments = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", description="Config overrides, such as device=cpu.")
]
ShardsArgument = Annotated[Path, Argument(description="A directory of shards, written by `distsyn parse`.")]
OutputOption = Annotated[
    Path | None,
    Option("--out", metavar="DIR", description="The output directory, created or resumed. By default, under runs/."),
]
RanksOption = Annotated[
    int, Option("--ranks", ge=1, description="The number of data-parallel processes to start on this machine.")
]
ClusterOption = Annotated[
    str | None,
    Option("--cluster", metavar="FILE", description="Submit to SLURM. cluster.KEY=VALUE overrides the cluster file."),
]
JsonOption = Annotated[bool, Option("--json", description="Print one JSON object.")]


class PositionalArguments(NamedTuple):
    """A command's positional arguments, by kind."""

    names: list[str]
    overrides: list[str]


class RecipeSelection(NamedTuple):
    """The recipe that a command names, if any, and its `key=value` overrides."""

    recipe: str | None
    overrides: list[str]


def split_arguments(arguments: Sequence[str] | None) -> PositionalArguments:
    """Separate paths and recipe names from `key=value` overrides. An existing path is never an override."""
    positional = PositionalArguments([], [])
    for argument in arguments or ():
        is_override = "=" in argument and not Path(argument).exists()
        (positional.overrides if is_override else positional.names).append(argument)
    return positional


def select_recipe(arguments: Sequence[str] | None) -> RecipeSelection:
    """Split `[RECIPE] [KEY=VALUE]...`. Raises `UserError` if several recipes are named."""
    names, overrides = split_arguments(arguments)
    if len(names) > 1:
        raise UserError(f"Expected one recipe, but got {names}. Write overrides as key=value, with no spaces.")
    return RecipeSelection(names[0] if names else None, overrides)


def get_default_output_directory(recipe: str) -> Path:
    """Return the directory under runs/ that is named after `recipe`."""
    return Path("runs", Path(recipe).stem)
