"""Expands `train.lr: 0.1` to `train: {lr: 0.1}`.

The schema is needed, because the keys of a dict-valued field, such as the variant name `v1.5`, are data.
"""

from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin

from distsyn.config.base import Component, Config, ConfigOverrides
from distsyn.errors import UserError


def expand_keys(values: Any, annotations: Sequence[Any], prefix: str = "") -> Any:
    """Return `values` with every dotted field name replaced by nested dictionaries.

    Args:
        values: Parsed YAML.
        annotations: The types that `values` may have.
        prefix: The dotted key of `values`, for error messages.
    """
    if not isinstance(values, dict):
        return values
    candidate_types = [member for annotation in annotations for member in _iter_union_members(annotation)]
    config_classes = [member for member in candidate_types if isinstance(member, type) and issubclass(member, Config)]
    item_types = [get_args(member)[1] for member in candidate_types if get_origin(member) is dict]

    if config_classes or ConfigOverrides in candidate_types:
        nested_values: dict[str, Any] = {}
        for key, value in values.items():
            nested_values = _combine_values(nested_values, nest_value(str(key), value), prefix)
        values = nested_values
    return {
        key: expand_keys(value, [*item_types, *_list_field_types(config_classes, key)], f"{prefix}{key}.")
        for key, value in values.items()
    }


def nest_value(dotted_key: str, value: Any, existing_values: Any = None) -> dict[str, Any]:
    """Return `value` inside one dictionary for each part of `dotted_key`.

    Args:
        dotted_key: Such as `train.lr`.
        value: The innermost value.
        existing_values: What the result will be merged into. A key of it that contains dots is not split.
    """
    siblings = existing_values if isinstance(existing_values, dict) else {}
    matching_keys = [key for key in siblings if f"{dotted_key}.".startswith(f"{key}.")]
    first_key = max(matching_keys, key=len, default=dotted_key.partition(".")[0])
    if first_key == dotted_key:
        return {first_key: value}
    return {first_key: nest_value(dotted_key.removeprefix(f"{first_key}."), value, siblings.get(first_key))}


def _combine_values(first: Any, second: Any, prefix: str) -> dict[str, Any]:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        raise UserError(f"{prefix.removesuffix('.')!r} is set twice, with and without a dotted key. Remove one.")
    return first | {
        key: _combine_values(first[key], value, f"{prefix}{key}.") if key in first else value
        for key, value in second.items()
    }


def _iter_union_members(annotation: Any) -> Iterator[Any]:
    if isinstance(annotation, TypeAliasType) and annotation is not ConfigOverrides:
        yield from _iter_union_members(annotation.__value__)
    elif get_origin(annotation) is Annotated:
        yield from _iter_union_members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _iter_union_members(member)
    else:
        yield annotation
        if isinstance(annotation, type) and issubclass(annotation, Component):
            # The `kind` may be set by another recipe in the `extends` chain.
            yield from annotation.get_registered_kinds().values()


def _list_field_types(config_classes: Sequence[type[Config]], name: str) -> list[Any]:
    fields = (config_class.model_fields.get(name) for config_class in config_classes)
    return [field.annotation for field in fields if field]
