"""Resolves, downloads and loads Hugging Face models. Code that is distributed with a model is never run."""

import json
import re
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distsyn.console import log
from distsyn.errors import UserError
from distsyn.models.huggingface.model_files import (
    CONFIG_NAME,
    WEIGHT_PATTERNS,
    check_file_readable,
    check_not_placeholder,
    fingerprint_model,
    fingerprint_tokenizer,
    list_tokenizer_files,
    list_weight_files,
    read_json_object,
)

__all__ = [
    "build_empty_network",
    "fingerprint_model",
    "fingerprint_tokenizer",
    "import_transformers",
    "is_lowercased_by_mistake",
    "load_network",
    "load_tokenizer",
    "resolve_model_directory",
]

_DOWNLOAD_PATTERNS = ("*.json", "*.txt", "*.model", "README.md")
_LAYER_INDEX = re.compile(r"(?:^|\.)layers?\.(\d+)\.")
_BRACKETED_TOKEN = re.compile(r"\[.+\]|<.+>")
# An uncased vocabulary can have a few upper-case placeholders, such as "URL". In BERT's cased one the fraction is 0.3.
MIN_CASED_TOKEN_FRACTION = 0.01


def resolve_model_directory(name: str, download: bool = False) -> Path:
    """Return the local directory of a model.

    Args:
        name: A Hub name, a model directory, or a run directory.
        download: Whether a Hub model that is not in the local Hugging Face cache may be downloaded.
    """
    if Path(name).is_dir():
        return _resolve_local_directory(Path(name))

    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        config_path = try_to_load_from_cache(name, CONFIG_NAME)
    except HFValidationError:
        raise UserError(f"{name} is neither a directory nor the name of a Hugging Face model.") from None
    if isinstance(config_path, str) and _is_model_directory(Path(config_path).parent):
        return Path(config_path).parent
    if not download:
        raise UserError(f"{name} is not on this machine. On one with network access, run: distsyn download {name}")
    return _download_model(name)


def _is_model_directory(directory: Path) -> bool:
    return (directory / CONFIG_NAME).is_file() and bool(list_weight_files(directory))


def _resolve_local_directory(path: Path) -> Path:
    directory = path / "model" if (path / "model").is_dir() and not _is_model_directory(path) else path
    if _is_model_directory(directory):
        return directory
    missing_file = "model.safetensors or pytorch_model.bin" if (directory / CONFIG_NAME).is_file() else CONFIG_NAME
    raise UserError(f"{directory} holds no model: it has no {missing_file}. If it is a run, let it finish first.")


def _download_model(name: str) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    log.info(f"Downloading {name}")
    try:
        has_safetensors = any(file_name.endswith(".safetensors") for file_name in HfApi().list_repo_files(name))
        patterns = [*_DOWNLOAD_PATTERNS, WEIGHT_PATTERNS[0 if has_safetensors else 1]]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # The client propagates the exceptions of its HTTP library.
        raise UserError(
            f"{name} is not a directory, and downloading it from the Hub failed ({type(error).__name__}). "
            "Check the name and the network connection."
        ) from error


def import_transformers() -> Any:
    """Import Transformers, which takes seconds, and disable its warnings and progress bars."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextmanager
def _report_damaged_files(component: str, directory: Path, paths: Sequence[Path]) -> Generator[None]:
    """Convert an exception of Transformers to a `UserError` that names the damaged file, or else all of `paths`."""
    prefix = f"Cannot load the {component} in {directory}"
    try:
        yield
    except Exception as error:  # A damaged file can cause any exception type, and `tokenizers` raises the base class.
        try:
            for path in filter(Path.is_file, [*paths, directory / CONFIG_NAME]):
                check_file_readable(path)
        except UserError as file_error:
            raise UserError(f"{prefix}: {file_error}") from error
        reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".")
        file_names = ", ".join(path.name for path in paths)
        raise UserError(f"{prefix}: {type(error).__name__}: {reason}. Check {file_names}.") from error


def load_tokenizer(directory: Path, standalone: bool = False) -> Any:
    """Load a BERT-family tokenizer that has a `tokenizers` backend, with truncation and padding disabled.

    Args:
        directory: A model directory, or a directory with only tokenizer files.
        standalone: True if the tokenizer is not used with the model in `directory`, whose size is then not checked.
    """
    tokenizer = _read_tokenizer(directory)
    if _has_wrong_default_casing(tokenizer, directory):
        tokenizer = _read_tokenizer(directory, do_lower_case=False)
    embedding_size = None if standalone else read_json_object(directory / CONFIG_NAME).get("vocab_size")
    if isinstance(embedding_size, int) and len(tokenizer) > embedding_size:
        raise UserError(
            f"The tokenizer in {directory} ({_format_tokenizer_files(directory)}) has {len(tokenizer):,} tokens, but "
            f"{CONFIG_NAME} has vocab_size={embedding_size:,}. Restore the model's tokenizer, or call "
            f"resize_token_embeddings({len(tokenizer)}) on the model and save it."
        )
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # The string "[MASK]" in the input is ordinary text.
    return tokenizer


def is_lowercased_by_mistake(directory: Path) -> bool:
    """Return whether stock Transformers lower-cases the input of the cased tokenizer in `directory`."""
    return _has_wrong_default_casing(_read_tokenizer(directory), directory)


def _format_tokenizer_files(directory: Path) -> str:
    return ", ".join(path.name for path in list_tokenizer_files(directory))


def _read_tokenizer(directory: Path, **overrides: Any) -> Any:
    paths = list_tokenizer_files(directory)
    with _report_damaged_files("tokenizer", directory, paths or [directory / "tokenizer.json"]):
        for path in paths:
            if path.name == "vocab.txt":  # Any text is a valid vocab.txt to Transformers.
                check_not_placeholder(path)
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(directory, trust_remote_code=False, **overrides)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"{directory} uses {type(tokenizer).__name__}, which is implemented in Python and gives no character "
            "offsets. distsyn needs a fast tokenizer: use a model that has a tokenizer.json."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{directory} holds no tokenizer. Add its tokenizer.json, vocab.txt or SentencePiece model.")
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id):
        raise UserError(
            f"{directory} is not a BERT-family model: its tokenizer_config.json defines no cls_token, sep_token or "
            "mask_token."
        )
    model = tokenizer.backend_tokenizer.model
    unknown_token = getattr(model, "unk_token", None)
    if unknown_token and model.token_to_id(unknown_token) is None:
        raise UserError(
            f"The vocabulary in {directory} ({_format_tokenizer_files(directory)}) lacks the unknown token "
            f"{unknown_token}. Restore or download the files again."
        )
    return tokenizer


def _has_wrong_default_casing(tokenizer: Any, directory: Path) -> bool:
    """Detect lower-casing that no file asks for: BERT's tokenizer classes default to `do_lower_case=True`."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    if normalizer is None or "A" in normalizer.normalize_str("A"):
        return False
    if "do_lower_case" in read_json_object(directory / "tokenizer_config.json"):
        return False
    if serialized := read_json_object(directory / "tokenizer.json"):
        return not re.search(r'"lowercase": true|"Lowercase"', json.dumps(serialized.get("normalizer")))
    tokens = [token for token in tokenizer.get_vocab() if not _BRACKETED_TOKEN.fullmatch(token)]
    return sum(token != token.lower() for token in tokens) > MIN_CASED_TOKEN_FRACTION * len(tokens)


def _load_config(directory: Path) -> Any:
    with _report_damaged_files("model", directory, [directory / CONFIG_NAME]):
        return import_transformers().AutoConfig.from_pretrained(directory, trust_remote_code=False)


def build_empty_network(directory: Path) -> Any:
    """Build the encoder that `directory`'s config.json describes, with uninitialized weights."""
    from transformers.initialization import no_init_weights

    config = _load_config(directory)
    with _report_damaged_files("model", directory, [directory / CONFIG_NAME]), no_init_weights():
        return import_transformers().AutoModel.from_config(config, trust_remote_code=False)


def load_network(directory: Path, masked_lm: bool = False, require_lm_head: bool = False) -> Any:
    """Load a pretrained network in float32.

    Args:
        directory: A model directory.
        masked_lm: Load the masked-LM head too. If the weights lack it, it is initialized randomly.
        require_lm_head: Refuse weights that lack the masked-LM head.
    """
    transformers = import_transformers()
    model_class = transformers.AutoModelForMaskedLM if masked_lm else transformers.AutoModel
    config = _load_config(directory)
    paths = [directory / CONFIG_NAME, *directory.glob("*.index.json"), *list_weight_files(directory)]
    with _report_damaged_files("model", directory, paths):
        network, loading_info = model_class.from_pretrained(
            directory,
            config=config,
            dtype="float32",
            trust_remote_code=False,
            use_kernels=False,  # Hub kernels are downloaded on first use, and compute nodes are offline.
            ignore_mismatched_sizes=True,  # Reported below, with the tensor's name.
            output_loading_info=True,
        )
    _check_weights_match_config(directory, config, loading_info)
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "pooler" not in key)
    is_head_optional = masked_lm and not require_lm_head
    for key in missing_keys:
        if not is_head_optional or key.startswith(f"{network.base_model_prefix}."):
            raise UserError(f"{directory} lacks weights that its {CONFIG_NAME} requires, such as {key}.")
    if missing_keys:
        log.info(f"{directory} has no masked-LM head, so the head is initialized randomly.")
    return network


def _check_weights_match_config(directory: Path, config: Any, loading_info: dict[str, Any]) -> None:
    remedy = f"Restore the {CONFIG_NAME} that was saved with these weights."
    if loading_info["mismatched_keys"]:
        key, stored_shape, expected_shape = max(loading_info["mismatched_keys"], key=lambda entry: len(entry[1]))
        raise UserError(
            f"Cannot load the model in {directory}: {key} has shape {list(stored_shape)} in the weights, but "
            f"{list(expected_shape)} according to {CONFIG_NAME}. {remedy}"
        )
    matches = filter(None, map(_LAYER_INDEX.search, loading_info["unexpected_keys"]))
    stored_layer_count = max((int(match[1]) + 1 for match in matches), default=0)
    if stored_layer_count > getattr(config, "num_hidden_layers", stored_layer_count):
        raise UserError(
            f"Cannot load the model in {directory}: the weights have {stored_layer_count} layers, but {CONFIG_NAME} "
            f"has {config.num_hidden_layers}. {remedy}"
        )
