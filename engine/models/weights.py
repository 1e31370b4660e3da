"""Where a decoder's tensors come from: a checkpoint, or a random generator."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inferlab.engine.errors import SetupError
from inferlab.engine.models.shape import Shape

# Gives the tensor of a name, which must have the given size.
Weights = Callable[[str, tuple[int, ...]], Tensor]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class MissingWeight(SetupError):
    """A checkpoint has no tensor of that name."""


def checkpoint_weights(folder: Path, device: torch.device) -> Weights:
    """Where there is a vision tower, the text model's tensors have the names that they would have alone."""
    index = folder / "model.safetensors.index.json"
    try:
        shards = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
        files: dict[str, tuple[Path, str]] = {}
        for path in sorted({folder / name for name in shards.values() or ["model.safetensors"]}):
            with safe_open(path, "pt") as file:
                files |= {key.replace(".language_model.", "."): (path, key) for key in file.offset_keys()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise SetupError(f"the weights in {folder} cannot be read ({error}). Fetch them again.") from error

    def load(name: str, size: tuple[int, ...]) -> Tensor:
        if name not in files:
            raise MissingWeight(f"the weights in {folder} lack {name}, which config.json calls for")
        path, key = files[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != size:
            raise SetupError(f"{name} in {folder} has size {tuple(tensor.shape)}; config.json says {size}")
        return tensor.to(device)

    return load


def tied_as_saved(shape: Shape, stored: Weights) -> tuple[Shape, Weights]:
    """As in transformers, a tied tensor may be saved under either name, and two that differ are not tied."""
    if not shape.tied_head:
        return shape, stored
    try:
        head = stored(HEAD, (shape.vocab_size, shape.width))
    except MissingWeight:
        return shape, stored
    try:
        return replace(shape, tied_head=torch.equal(head, stored(EMBEDDING, head.shape))), stored
    except MissingWeight:
        return shape, lambda name, size: stored(HEAD if name == EMBEDDING else name, size)


def random_weights(device: torch.device, dtype: torch.dtype, std: float = 0.02) -> Weights:
    """Weights as a model has them before training, the same ones at every start."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, size: tuple[int, ...]) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(size, dtype=dtype, device=device)
        return (std * torch.randn(size, generator=generator, device=device)).to(dtype)

    return draw
