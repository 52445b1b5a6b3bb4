"""Builds one validated config from a YAML recipe, the recipes that it extends, and `key=value` overrides."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import yaml
from pydantic import ValidationError

from distsyn.config.base import Config, suggest_choice
from distsyn.config.dotted_keys import expand_keys, nest_value
from distsyn.config.plugins import load_plugins
from distsyn.errors import UserError

MAX_VALUE_COUNT = 1_000_000  # YAML aliases can expand exponentially.

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the recipes inside the package; a checkout has them beside it.
_SHIPPED_ROOT = _PACKAGE_DIRECTORY / "shipped"
SHIPPED_RECIPE_DIRECTORY = (_SHIPPED_ROOT if _SHIPPED_ROOT.is_dir() else _PACKAGE_DIRECTORY.parent) / "configs"


class _RecipeLoader(yaml.BaseLoader):
    """Leaves scalars as strings for pydantic to convert, because YAML 1.1 misreads `2e-5`, `12:00:00` and `no`."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key!r} is set twice; keep one", problem_mark=key_node.start_mark)
            seen_keys.add(key)
        return super().construct_mapping(node, deep)


def load_config[ConfigT: Config](schema: type[ConfigT], recipe: str, overrides: Sequence[str] = ()) -> ConfigT:
    """Read a recipe, apply overrides and validate the result.

    Args:
        schema: The config class.
        recipe: The path of a YAML file, or the name of a shipped recipe.
        overrides: `key=value` arguments.
    """
    return validate_values(schema, apply_overrides(read_recipe(recipe, schema), overrides), recipe)


def read_recipe(recipe: str, schema: type[Config] | None = None) -> dict[str, Any]:
    """Return a recipe's values merged into those of the recipes that it extends.

    Args:
        recipe: The path of a YAML file, or the name of a shipped recipe.
        schema: The config class. With it, dotted keys are expanded, so that they merge with nested ones.
    """
    return _read_recipe_file(_find_recipe(recipe, Path()), schema, ())


def is_override(argument: str) -> bool:
    """Return whether a command-line argument has the form `key=value`."""
    return re.match(r"[\w.-]+=", argument) is not None


def apply_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return `values` with the `key=value` arguments in `overrides` merged into it."""
    override_values: dict[str, Any] = {}
    for override in overrides:
        if not is_override(override):
            raise UserError(f"{override!r} is not a setting. Write key=value, as in train.max_steps=100.")
        key, text = override.split("=", 1)
        if not text.strip():
            raise UserError(
                f"{key} is empty, perhaps because a shell variable is not set. Give it a value, or write {key}=null "
                "to unset it."
            )
        value = _parse_yaml(text, override) if text == "null" or text.startswith(("[", "{")) else text
        override_values = merge_values(override_values, nest_value(key, value, values))
    return merge_values(values, override_values)


def expand_dotted_keys(values: dict[str, Any], schema: type[Config]) -> dict[str, Any]:
    """Return `values` with the dotted field names of `schema` nested. Keys of dict-valued fields are unchanged."""
    load_plugins()
    return expand_keys(values, [schema])


def merge_values(base: Any, changes: Any) -> Any:
    """Merge `changes` into `base` recursively. A section whose `kind` changes is replaced, not merged."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    if "kind" in base and changes.get("kind", base["kind"]) != base["kind"]:
        return changes
    return base | {key: merge_values(base.get(key), value) for key, value in changes.items()}


def validate_values[ConfigT: Config](schema: type[ConfigT], values: Any, source: str | Path) -> ConfigT:
    """Build a `schema` from `values`, or raise UserError that names `source` and lists each invalid key."""
    try:
        return schema.model_validate(expand_dotted_keys(values, schema))
    except ValidationError as error:
        lines = [f"Cannot use the settings of {source}:"]
        for field_error in error.errors():
            key = ".".join(map(str, field_error["loc"])) or "top level"
            message = field_error["msg"].removeprefix("Value error, ")
            if isinstance(field_error["input"], str):
                message += f" (got {field_error['input']!r})"
            lines.append(f"  {key}: {message}")
        raise UserError("\n".join(lines)) from None


def to_yaml(config: Config) -> str:
    """Serialize `config` as a recipe that sets every field."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _find_recipe(name: str, base_directory: Path) -> Path:
    for directory in (base_directory, Path("configs"), SHIPPED_RECIPE_DIRECTORY):
        for path in (directory / name, directory / f"{name}.yaml"):
            if path.is_file():
                return path.resolve()
    shipped_paths = SHIPPED_RECIPE_DIRECTORY.rglob("*.yaml")
    shipped_names = sorted(str(path.relative_to(SHIPPED_RECIPE_DIRECTORY).with_suffix("")) for path in shipped_paths)
    raise UserError(f"{name} is neither a YAML file nor a shipped recipe. {suggest_choice(name, shipped_names)}")


def _read_recipe_file(path: Path, schema: type[Config] | None, extending_paths: tuple[Path, ...]) -> dict[str, Any]:
    if path in extending_paths:
        raise UserError(f"{path} extends itself, through {extending_paths[-1]}. Remove one `extends`.")
    with path.open("rb") as file:
        values = _parse_yaml(file, path) or {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must be a YAML mapping of `key: value` lines.")
    parent_recipe = values.pop("extends", None)
    if schema:
        values = expand_dotted_keys(values, schema)
    if not parent_recipe:
        return values
    parent_path = _find_recipe(str(parent_recipe), path.parent)
    return merge_values(_read_recipe_file(parent_path, schema, (*extending_paths, path)), values)


def _parse_yaml(source: str | IO[bytes], source_name: str | Path) -> Any:
    try:
        values = yaml.load(source, _RecipeLoader)
        value_count = sum(1 for _ in islice(_iter_nested_values(values), MAX_VALUE_COUNT + 1))
    except yaml.YAMLError as error:
        raise UserError(f"Cannot read {source_name} as YAML: {error}") from None
    except RecursionError:
        raise UserError(f"{source_name} is nested too deeply to be a recipe.") from None
    if value_count > MAX_VALUE_COUNT:
        raise UserError(f"{source_name} has over {MAX_VALUE_COUNT:,} values after expanding YAML aliases. Use fewer.")
    return values


def _iter_nested_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_nested_values(item)
