"""Where a model's tensors come from: a checkpoint, or a random generator."""

import json
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import safe_open
from torch import Tensor

from inferlab.engine.errors import SetupError

# Gives the tensor of a name, which must have the given size.
Weights = Callable[[str, tuple[int, ...]], Tensor]


class MissingWeight(SetupError):
    """A checkpoint has no tensor of that name."""


def checkpoint_weights(folder: Path, device: torch.device, tied: tuple[str, ...] = ()) -> Weights:
    """As in transformers, a tied tensor may be saved under any of its names. Two that differ both count."""
    readers = _readers(folder)

    def read(name: str, size: tuple[int, ...]) -> Tensor:
        if _short(name) not in readers:
            raise MissingWeight(f"the weights in {folder} lack {name}, which config.json calls for")
        tensor = readers[_short(name)]()
        if tensor.shape != size:
            raise SetupError(f"{name} in {folder} has size {tuple(tensor.shape)}; config.json says {size}")
        return tensor.to(device)

    saved, read_once = [name for name in tied if _short(name) in readers], cache(read)

    def load(name: str, size: tuple[int, ...]) -> Tensor:
        if name not in tied or not saved:
            return read(name, size)
        shared = read_once(saved[0], size)
        return own if name in saved[1:] and not torch.equal(own := read(name, size), shared) else shared

    return load


def random_weights(
    device: torch.device, dtype: torch.dtype, tied: tuple[str, ...] = (), std: float = 0.02
) -> Weights:
    """Weights as a model has them before training, the same ones at every start."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, size: tuple[int, ...]) -> Tensor:
        if len(size) == 1 and name.endswith(".weight"):  # a norm's
            return torch.ones(size, dtype=dtype, device=device)
        return (std * torch.randn(size, generator=generator, device=device)).to(dtype)

    draw_once = cache(draw)
    return lambda name, size: draw_once(tied[0], size) if name in tied else draw(name, size)


def _readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """What reads each tensor, by its short name."""
    is_safetensors = any(folder.glob("model*.safetensors"))
    whole = "model.safetensors" if is_safetensors else "pytorch_model.bin"
    index = folder / f"{whole}.index.json"
    readers: dict[str, Callable[[], Tensor]] = {}
    try:
        shards = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
        for path in sorted({folder / name for name in shards.values() or [whole]}):
            readers |= _in_safetensors(path) if is_safetensors else _in_pickle(path)
    except UnpicklingError as error:
        raise SetupError(
            f"the .bin weights in {folder} are damaged, or hold code beside their tensors, which is never "
            "run. Fetch them again, or use a copy in safetensors."
        ) from error
    except Exception as error:  # each format fails with types of its own
        raise SetupError(f"the weights in {folder} cannot be read ({error}). Fetch them again.") from error
    return {_short(name): reader for name, reader in readers.items()}


def _in_safetensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    def read(key: str) -> Tensor:
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    with safe_open(path, "pt") as file:
        return {key: partial(read, key) for key in file.offset_keys()}


def _in_pickle(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Files from before PyTorch 1.6 are no archives, and cannot be mapped."""
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        key: partial(tensor.clone, memory_format=torch.contiguous_format) for key, tensor in tensors.items()
    }


def _short(name: str) -> str:
    """The same whether a model was saved with its head or without, and alone or beside a vision tower."""
    return name.replace(".language_model.", ".").removeprefix("model.")
