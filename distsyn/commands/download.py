"""`distsyn download`: caches models for compute nodes without network access, and downloads datasets."""

import re
from pathlib import Path

from distsyn.config.recipes import validate_values
from distsyn.console import log
from distsyn.data.datasets import catalog


def download_resource(name: str, datasets_directory: Path) -> None:
    """Download a dataset or a model, and log its location and licence.

    Args:
        name: A dataset in the catalog, `stanza[:LANG[:PACKAGE]]`, or a model on the Hugging Face Hub.
        datasets_directory: The parent of a dataset's directory. Models go to their library's cache.
    """
    provider, *options = name.split(":")
    if name in catalog.DATASETS:
        _download_dataset(name, datasets_directory / name)
    elif provider == "stanza":
        _download_stanza_model(name, options)
    else:
        _download_hub_model(name)


def _download_dataset(name: str, output_directory: Path) -> None:
    dataset = catalog.DATASETS[name]
    log.info(dataset.attribution)
    catalog.download_dataset(dataset, output_directory)
    log.info(f"{name} is in {output_directory}")


def _download_stanza_model(name: str, options: list[str]) -> None:
    from distsyn.parsers import StanzaConfig

    config = validate_values(StanzaConfig, dict(zip(("lang", "package"), options, strict=False)), name)
    config.fetch(download=True)
    log.info(
        f"{name} is in {config.get_model_directory()}. Licence: that of its treebanks; see Stanza's documentation."
    )


def _download_hub_model(name: str) -> None:
    from distsyn.models.huggingface.loading import resolve_model_directory

    model_directory = resolve_model_directory(name, download=True)
    card_path = model_directory / "README.md"
    model_card = card_path.read_text("utf-8", "replace") if card_path.exists() else ""
    licence_match = re.search(r"(?m)^license: *(\S+)", model_card)
    licence = licence_match[1] if licence_match else "see its page on the Hub"
    log.info(f"{name} is in {model_directory}. Licence: {licence}.")
