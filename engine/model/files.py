"""Finds a model's files, on disk or on the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from inferlab.engine.errors import SetupError

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
WEIGHT_FILES = ["model*.safetensors"]


def locate(model: str, *, with_weights: bool) -> Path:
    """The folder that holds `model`, which is a folder or a hub name."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        patterns = DESCRIPTION_FILES + (WEIGHT_FILES if with_weights else [])
        try:
            folder = Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
        except (OSError, HFValidationError) as error:
            raise SetupError(
                f"model '{model}' is no folder, and the hub did not give it: {str(error).splitlines()[0]} "
                "Check the name; for a gated model, set HF_TOKEN."
            ) from error
    if not (folder / "config.json").is_file():
        raise SetupError(f"model '{model}' has no config.json. Name a Hugging Face model or its folder.")
    if with_weights and not any(folder.glob("*.safetensors")):
        raise SetupError(
            f"model '{model}' has no .safetensors weights, the only kind that is loaded. "
            "Convert them, or set weights=random to measure speed alone."
        )
    return folder
