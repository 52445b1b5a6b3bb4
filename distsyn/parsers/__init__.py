"""Dependency parsers behind one interface."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny

from distsyn.parsers.base import Parser, ParserConfig
from distsyn.parsers.builtin import BuiltinConfig
from distsyn.parsers.stanza import StanzaConfig
from distsyn.parsers.stanza_models import RESOURCES_FILE

__all__ = ["BuiltinConfig", "Parser", "ParserChoice", "ParserConfig", "StanzaConfig"]


def _add_default_kind(values: Any) -> Any:
    """Default `kind` to `stanza` if `model` is a directory of Stanza models, and otherwise to `builtin`."""
    if not isinstance(values, dict):
        return values
    model = values.get("model")
    is_stanza_directory = model and Path(str(model), RESOURCES_FILE).expanduser().exists()
    return {"kind": "stanza" if is_stanza_directory else "builtin"} | values


ParserChoice = Annotated[
    SerializeAsAny[ParserConfig],
    BeforeValidator(_add_default_kind),
    Field(default_factory=BuiltinConfig, description="The dependency parser: kind=builtin or kind=stanza."),
]
