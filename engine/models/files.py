"""Finds a model's files, on disk or on the hub."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import file_exists, hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError

from inferlab.engine.errors import SetupError

DESCRIPTION_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken"]
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # the second only where the first is lacking


class ModelFiles:
    """Those of a folder or a hub name. Weights are fetched last, so that a model can be refused before."""

    def __init__(self, model: str) -> None:
        self.model = model
        self._is_local = Path(model).expanduser().is_dir()

    @cached_property
    def folder(self) -> Path:
        """With the config and the tokenizer."""
        if self._is_local:
            folder = Path(self.model).expanduser()
        else:
            folder = self._fetch(DESCRIPTION_FILES, revision=_served_commit(self.model))
        if not (folder / "config.json").is_file():
            raise SetupError(
                f"model '{self.model}' has no config.json. Name a Hugging Face model or its folder."
            )
        return folder

    def with_weights(self) -> Path:
        folder = self.folder
        for pattern in WEIGHT_FILES:
            if not (self._is_local or (folder / pattern.replace("*", "")).is_file()):
                self._fetch([pattern], revision=folder.name)  # a snapshot is named by its commit
            if any(folder.glob(pattern)):
                return folder
        raise SetupError(
            f"model '{self.model}' has no weights in {' or '.join(WEIGHT_FILES)}. Convert them, or set "
            "weights=random to measure speed alone."
        )

    def _fetch(self, patterns: list[str], revision: str | None) -> Path:
        try:
            found = snapshot_download(
                self.model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        except (OSError, HFValidationError) as error:
            raise SetupError(
                f"model '{self.model}' is no folder, and the hub did not give it: "
                f"{str(error).splitlines()[0]} Check the name; for a gated model, set HF_TOKEN."
            ) from error
        return Path(found)


def _served_commit(model: str) -> str | None:
    """That of the config, as a mirror may call a commit the latest that it cannot list."""
    with suppress(Exception):  # snapshot_download then uses the cache, or says what is wrong
        if file_exists(model, "config.json"):  # a download would keep trying a hub that is out of reach
            return Path(hf_hub_download(model, "config.json")).parent.name
    return None
