"""Keeps the outputs of release 0.1.0 on the segmenter that produced them."""

from distsyn.models.segmenter.versions import LEGACY_VERSION
from distsyn.parsers.base import ParserConfig
from distsyn.parsers.builtin import BuiltinConfig

LEGACY_PARSER_FINGERPRINT = "267c7e1a254c1bf6"  # The English parser with the segmenter of release 0.1.0.


def restore_segmenter_version(config: ParserConfig, stored_fingerprint: str | None) -> ParserConfig:
    """Return `config`, set to the segmenter of an output that recorded `stored_fingerprint` for its parser."""
    if isinstance(config, BuiltinConfig) and stored_fingerprint == LEGACY_PARSER_FINGERPRINT:
        return config.model_copy(update={"segmenter": LEGACY_VERSION})
    return config
