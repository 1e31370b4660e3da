"""A model that has lost enough to be another one."""

import shutil

from safetensors.torch import load_file, save_file


def rounded_to_4_bits(model, folder):
    """Copy a model's folder, and round its matrices there."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if weight.ndim == 2:
            step = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-6) / 7
            weights[name] = (weight / step).round() * step
    save_file(weights, folder / "model.safetensors")
    return folder
