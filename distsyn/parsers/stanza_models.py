"""Stanza's model files: which ones a package needs, how they are downloaded, and why they fail to load."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from distsyn.config.base import suggest_choice
from distsyn.errors import UserError
from distsyn.models.huggingface.loading import resolve_model_directory
from distsyn.storage.json_files import read_json

RESOURCES_FILE = "resources.json"
TOKENIZER_PROCESSORS = ("tokenize", "mwt")
ANNOTATOR_PROCESSORS = ("pos", "lemma", "depparse")
REQUIRED_PROCESSORS = ("tokenize", "pos", "depparse")


class StanzaPackage(NamedTuple):
    """The models of one package of one language, as `resources.json` lists them."""

    directory: Path
    language: str  # Never an alias.
    models: dict[str, str]  # The model name of each processor.
    model_paths: dict[str, Path]  # By processor. Some have no file: `lemma: identity`, and external tokenizers.
    paths: list[Path]  # `model_paths` and their dependencies: word vectors and character language models.


def get_default_directory() -> Path:
    """Return the directory to which Stanza downloads models."""
    from stanza.resources.common import DEFAULT_MODEL_DIR

    return Path(DEFAULT_MODEL_DIR)


def read_package(directory: Path, language: str, package_name: str) -> StanzaPackage:
    """Look up a package in the `resources.json` of `directory`.

    Args:
        directory: A directory with Stanza's layout. The model files need not exist.
        language: A Stanza language code or alias.
        package_name: A package of that language, such as `default` or `default_accurate`.
    """
    resources_path = directory / RESOURCES_FILE
    resources = read_json(resources_path)
    try:
        return _find_package(resources, directory, language, package_name)
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{resources_path} is not a valid Stanza resource index ({error!r}). Delete it and download it again."
        ) from None


def _find_package(resources: Any, directory: Path, language: str, package_name: str) -> StanzaPackage:
    if language not in resources.keys():  # noqa: SIM118 (a JSON list must raise)
        raise UserError(
            f"parser.lang={language}: {directory} has no such language. {suggest_choice(language, list(resources))}"
        )
    language = resources[language].get("alias", language)
    language_resources = resources[language]
    packages = language_resources.get("packages", {})
    if package_name not in packages:
        raise UserError(
            f"parser.package={package_name}: Stanza has no such package for {language}. "
            f"{suggest_choice(package_name, list(packages))}"
        )

    package = {"lemma": "identity"} | packages[package_name]  # The parser needs lemmas, and some packages have none.
    missing_processors = [processor for processor in REQUIRED_PROCESSORS if processor not in package]
    if missing_processors:
        raise UserError(
            f"Stanza's package {package_name!r} for {language} has no {missing_processors[0]} model, so it cannot "
            "parse. Set another parser.package."
        )
    models = {name: package[name] for name in (*TOKENIZER_PROCESSORS, *ANNOTATOR_PROCESSORS) if name in package}

    def get_model_path(processor: str, model: str) -> Path:
        return directory / language / processor / f"{model}.pt"

    stored_models = {name: model for name, model in models.items() if model in language_resources.get(name, {})}
    required_files = set(stored_models.items())
    for processor, model in stored_models.items():
        dependencies = language_resources[processor][model].get("dependencies", [])
        required_files |= {(dependency["model"], dependency["package"]) for dependency in dependencies}
    model_paths = {processor: get_model_path(processor, model) for processor, model in stored_models.items()}
    paths = [get_model_path(processor, model) for processor, model in sorted(required_files)]
    return StanzaPackage(directory, language, models, model_paths, paths)


def download_package(directory: Path, language: str, package_name: str) -> None:
    """Download `resources.json` and the package's model files to `directory`."""
    from stanza.resources.common import download, download_resources_json

    try:
        download_resources_json(str(directory))
        package = read_package(directory, language, package_name)
        # Stanza's downloader raises for a processor that has no file.
        processors = {processor: package.models[processor] for processor in package.model_paths}
        download(package.language, str(directory), package=None, processors=processors, download_json=False)
    except UserError:
        raise
    except Exception as error:  # Stanza propagates the exceptions of its HTTP clients.
        raise UserError(
            f"Cannot download Stanza's {language} models ({type(error).__name__}). Check the network, or set "
            "parser.model to a directory of Stanza models."
        ) from error


def fetch_transformers(package: StanzaPackage, download: bool) -> None:
    """Make sure that the Hugging Face models under the package's tagger and parser are on disk.

    `resources.json` does not list them. Only the checkpoints do, which Stanza names `*charlm` if they have none.
    """
    for processor in ("pos", "depparse"):
        path = package.model_paths.get(processor)
        if not path or path.stem.endswith("charlm"):
            continue
        checkpoint = load_checkpoint(path)
        transformer_name = checkpoint.get("config", {}).get("bert_model")
        if transformer_name:
            resolve_model_directory(transformer_name, download)
        if checkpoint.get("bert_lora") and not find_spec("peft"):
            raise UserError(f"{path} contains LoRA adapters, which need the peft library. Run: pip install peft")


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Load a model file as Stanza does, with `weights_only=True`, so that it cannot execute code."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # The type depends on where the file is damaged.
        # torch wraps the unpickler's error in advice to load the file without restriction.
        cause = error.__context__ or error
        first_sentence = re.split(r"\.\s|\n", str(cause))[0]
        raise UserError(
            f"Cannot load {path} with torch {torch.__version__} ({type(cause).__name__}: {first_sentence}). If the "
            "file is damaged or incomplete, delete it and download it again. Stanza's format needs torch<2.16."
        ) from None
    if not isinstance(checkpoint, dict):
        raise UserError(f"{path} is not a Stanza model. Delete it and download it again.")
    return checkpoint


def load_pipeline(package: StanzaPackage, device: str, **options: Any) -> Any:
    """Build a `stanza.Pipeline` without network access.

    Args:
        package: The models to load.
        device: A torch device name.
        options: Processor options, such as `pos_batch_size`.
    """
    import stanza

    try:
        return stanza.Pipeline(
            package.language,
            dir=str(package.directory),
            package=None,
            processors=dict(package.models),
            download_method=None,
            device=device,
            logging_level="CRITICAL",
            **options,
        )
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        for path in package.paths:  # Stanza's exceptions do not name the file.
            load_checkpoint(path)
        model_names = ", ".join(f"{processor}/{path.name}" for processor, path in package.model_paths.items())
        raise UserError(
            f"Stanza {stanza.__version__} cannot load the models in {package.directory / package.language} "
            f"({model_names}): {type(error).__name__}: {error}"
        ) from error
