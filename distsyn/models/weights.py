"""Saves and loads a module's weights as safetensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from distsyn.errors import UserError
from distsyn.storage.formats.model_directory import WEIGHTS_FILENAME


def _get_deduplicated_state(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with each tied weight under its first name only."""
    state = module.state_dict(keep_vars=True)
    first_names: dict[int, str] = {}
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
    return {name: state[name].detach() for name in first_names.values()}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write `tensors` to the safetensors file `path`. A failed write raises OSError."""
    # Copying to the CPU also separates LSTM weights, which cuDNN stores in one buffer.
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(cpu_tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None


def save_weights(module: nn.Module, directory: Path) -> None:
    """Write the weights of `module` to model.safetensors in `directory`."""
    save_tensors(_get_deduplicated_state(module), directory / WEIGHTS_FILENAME)


def read_weights(directory: Path) -> dict[str, Tensor]:
    """Return the tensors of model.safetensors in `directory`."""
    path = directory / WEIGHTS_FILENAME
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a backup.") from None


def load_weights(module: nn.Module, directory: Path, prefix: str = "") -> None:
    """Load weights strictly: a missing tensor, an unexpected tensor or a shape mismatch raises a UserError.

    Args:
        module: Receives the weights, in place.
        directory: Contains model.safetensors.
        prefix: Only tensors whose names start with it are loaded, and it is removed from their names.
    """
    module_tensors = _get_deduplicated_state(module)
    stored_tensors = {
        name.removeprefix(prefix): tensor for name, tensor in read_weights(directory).items() if name.startswith(prefix)
    }
    for name in sorted(module_tensors.keys() | stored_tensors.keys()):
        expected_shape = _describe_shape(module_tensors.get(name))
        stored_shape = _describe_shape(stored_tensors.get(name))
        if stored_shape != expected_shape:
            raise UserError(
                f"{directory / WEIGHTS_FILENAME} does not fit the model that its directory describes: {prefix}{name} "
                f"is {stored_shape} in the file and {expected_shape} in the model. Restore the directory from a backup."
            )
    for name, tensor in module_tensors.items():
        tensor.copy_(stored_tensors[name])


def _describe_shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(list(tensor.shape))
