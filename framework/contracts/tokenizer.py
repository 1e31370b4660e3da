"""The client's tokenizer. Where it can it reads tokenizer.json itself, as transformers is slow to import."""

import json
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache, cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from inferlab.contracts.errors import ConfigError
from inferlab.readers.sentencepiece import backend_of

FILES = ["tokenizer*", "special_tokens_map.json", "chat_template.jinja", "config.json"]
FILES += ["vocab.*", "merges.txt", "tekken.json", "*.spm", "spiece.model", "sentencepiece.bpe.model"]
VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json", "spiece.model", "sentencepiece.bpe.model")
# transformers builds any other class anew from the file's vocabulary, and it may then encode otherwise.
READ_DIRECTLY = ("PreTrainedTokenizer", "TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer")
TEKKEN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}  # Mistral's tekken.json does not name them
HUB_PATIENCE_S = 1.5  # how long the hub has to say that it holds an optional tokenizer


class TokenizerMissing(ConfigError):
    """The tokenizer cannot be loaded."""


class Tokenizer:
    """A model's tokenizer and chat template, loaded on first use from a folder or the hub."""

    def __init__(self, name: str, *, is_optional: bool = False) -> None:
        self.name = name
        self.is_optional = is_optional  # a run can do without it, and so does not wait long for the hub
        self._last_segments: dict[str, list[int]] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True, pair: str | None = None) -> list[int]:
        """With a `pair`, the two texts as a cross-encoder reads them."""
        texts = [text if pair is None else (text, pair)]
        # Only the batch call lets go of the GIL, which the event loop needs meanwhile.
        ids: list[int] = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_chat(self, messages: Sequence[dict[str, Any]], **template_options: Any) -> list[int]:
        """The ids of a conversation in the chat template, up to where the assistant's answer begins."""
        from jinja2 import TemplateError

        try:
            from transformers.utils.chat_template_utils import render_jinja_template
        except ImportError as error:
            raise self._lacks_transformers("its chat template") from error
        if self._chat_template is None:
            raise ConfigError(
                f"'{self.name}' has no chat template, so it takes no messages and no system prompt. Use "
                "client=completions with plain text, which dataset.template can make of a row's fields."
            )
        knows_developer = bool(re.search("['\"]developer['\"]", self._chat_template))
        try:
            rendered = render_jinja_template(
                [[_as_served(message, knows_developer) for message in messages]],
                chat_template=self._chat_template,
                **{"add_generation_prompt": True, **self._named_tokens, **template_options},
            )
        except (TemplateError, TypeError) as error:  # the second, if it adds a list of parts to a text
            raise ConfigError(f"the chat template of '{self.name}' refuses a prompt: {error}") from error
        return self._encode_rendered(rendered[0][0])

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode_batch([list(ids)], skip_special_tokens=skip_special_tokens)[0]
        return text

    @property
    def has_chat_template(self) -> bool:
        return self._chat_template is not None

    @cached_property
    def vocab_size(self) -> int:
        """The size of the vocabulary, not counting tokens that were added to it."""
        size: int = self._backend.get_vocab_size(with_added_tokens=False)
        return size

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """Every id of the vocabulary that is no special token."""
        return sorted(set(self._backend.get_vocab(with_added_tokens=False).values()) - self.special_ids)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """Those that a server leaves out of an answer's text."""
        special = {id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.special}
        return frozenset(special | set(map(self._backend.token_to_id, self._named_tokens.values()))) - {None}

    @property
    def eos_id(self) -> int | None:
        """Older tokenizers, such as BART's, name it in no file. It is then the token that closes a text."""
        if (token := self._named_tokens.get("eos_token")) is None:
            _, closing = self.added_ids
            return closing[0] if closing else None
        eos_id: int | None = self._backend.token_to_id(token)
        return eos_id

    @cached_property
    def pieces(self) -> list[str]:
        """By id, what a token adds to a text that it does not begin. A part of a character is U+FFFD."""
        before = self.encode("a", add_special_tokens=False)
        pairs = [[*before, id_] for id_ in range(1 + max(self._backend.get_vocab().values()))]
        start = len(self.decode(before))
        return [text[start:] for text in self._backend.decode_batch(pairs, skip_special_tokens=False)]

    @cached_property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and those that it puts after."""
        encoding = self._backend.encode("a")
        own = [place for place, special in enumerate(encoding.special_tokens_mask) if not special]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    @property
    def on_disk(self) -> bool:
        """Whether it can be had with no download."""
        folder = _own_folder(self.name) or _cached_folder(self.name)
        return folder is not None and _has_vocabulary(folder)

    def _encode_rendered(self, text: str) -> list[int]:
        """A session's turn repeats the last, so only the segments that the last chat lacked are encoded."""
        starts = [0, *(match.start() for match in self._segment_openers.finditer(text)), len(text)]
        segments = [text[start:end] for start, end in pairwise(starts)]
        known = self._last_segments
        new = list(set(segments) - known.keys())
        encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
        known = known | {segment: encoding.ids for segment, encoding in zip(new, encodings, strict=True)}
        self._last_segments = {segment: known[segment] for segment in segments}
        return list(chain.from_iterable(map(known.__getitem__, segments)))

    @cached_property
    def _segment_openers(self) -> re.Pattern[str]:
        """The template's special tokens. What comes before one changes neither it nor what follows."""
        used = f"{self._chat_template} {list(self._named_tokens.values())}"
        openers = [
            re.escape(token.content)
            for token in self._backend.get_added_tokens_decoder().values()
            if token.special
            and token.content in used
            and not (token.lstrip or token.normalized or token.single_word)
        ]
        return re.compile("|".join(openers) or r"\A")

    @cached_property
    def _folder(self) -> Path:
        found = _own_folder(self.name) or (_fetch_once if self.is_optional else _fetch)(self.name)
        if isinstance(found, str):
            raise self._missing(found)
        return found

    @cached_property
    def _backend(self) -> Any:
        import tokenizers

        file = self._folder / "tokenizer.json"
        try:
            kind = (self._config.get("tokenizer_class") or READ_DIRECTLY[0]).removesuffix("Fast")
            if self._is_tekken:
                from transformers import PreTrainedTokenizerFast

                # As the engine loads it: the tokenizer.json beside it may split text by a wrong pattern.
                named: dict[str, Any] = {} if file.is_file() else {**TEKKEN_TOKENS, "add_bos_token": True}
                tekken = PreTrainedTokenizerFast.from_pretrained(
                    self._folder, fix_mistral_regex=True, **named
                )
                backend = tekken.backend_tokenizer
            elif file.is_file() and kind in READ_DIRECTLY:
                backend = tokenizers.Tokenizer.from_file(str(file))
                if kind == "GPT2Tokenizer":  # transformers, and so a server, ignores how the file splits text
                    adds_space = bool(self._config.get("add_prefix_space"))
                    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
            else:
                from transformers import AutoTokenizer

                backend = backend_of(AutoTokenizer.from_pretrained(self._folder))
        except Exception as error:  # tokenizers raises no narrower type
            if isinstance(error, ImportError) and error.name == "transformers":
                raise self._lacks_transformers("reading it") from error
            raise self._missing(str(error).strip().partition("\n")[0]) from error
        backend.no_truncation()
        backend.no_padding()
        return backend

    @property
    def _is_tekken(self) -> bool:
        return (self._folder / "tekken.json").is_file()

    @cached_property
    def _config(self) -> dict[str, Any]:
        files = [self._folder / "special_tokens_map.json", self._folder / "tokenizer_config.json"]
        return {k: v for file in files if file.is_file() for k, v in json.loads(file.read_bytes()).items()}

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        """`bos_token` and its kin."""
        return (TEKKEN_TOKENS if self._is_tekken else {}) | {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @cached_property
    def _chat_template(self) -> str | None:
        file = self._folder / "chat_template.jinja"
        template = file.read_text(encoding="utf-8") if file.is_file() else self._config.get("chat_template")
        if isinstance(template, list):
            return {named["name"]: named["template"] for named in template}.get("default")
        return template

    def _missing(self, cause: str) -> ConfigError:
        return TokenizerMissing(
            f"the tokenizer '{self.name}' cannot be loaded: {cause}. Set tokenizer= to the model's hub name "
            "or folder. A file of text needs none, nor does a remote server that is sent text."
        )

    def _lacks_transformers(self, what: str) -> ConfigError:
        return TokenizerMissing(
            f"the tokenizer '{self.name}' cannot be loaded: {what} needs transformers. Run "
            "`pip install transformers`, which does not install torch."
        )


@lru_cache(maxsize=4)
def load_tokenizer(name: str, working_dir: Path, *, is_optional: bool) -> Tokenizer:
    """Points share one, as loading it takes longer than checking a point. A name may be a relative path."""
    return Tokenizer(name, is_optional=is_optional)


def _own_folder(name: str) -> Path | None:
    # Path.expanduser would raise on a hosted model's name such as "~maker/latest".
    folder = Path(os.path.expanduser(name))  # noqa: PTH111
    return folder if folder.is_dir() else None


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):
        for file in ("tokenizer_config.json", "tokenizer.json"):  # BART has only the second
            if isinstance(cached := try_to_load_from_cache(name, file), str):
                return Path(cached).parent
    return None


def _fetch(name: str, patience_s: float | None = None) -> Path | str:
    """Its folder in the hub's cache, after a download if need be, or else why there is none."""
    if (folder := _cached_folder(name)) and _has_vocabulary(folder):
        return folder
    is_there = True if patience_s is None else _hub_has(name, patience_s)
    if is_there is None:
        return f"the hub did not answer within {patience_s:g} s, and is waited for only if tokenizer= is set"
    with suppress(OSError, ValueError):
        if is_there:
            return _download(name)
    return "it is no folder, and the hub did not give it"


@cache  # also a failure, so that a sweep waits once, and all its points make their prompts in the same way
def _fetch_once(name: str) -> Path | str:
    return _fetch(name, HUB_PATIENCE_S)


def _hub_has(name: str, patience_s: float) -> bool | None:
    """None if the hub does not say in time. A thread asks, as no timeout covers the look-up of a host."""
    from huggingface_hub import file_exists, get_session

    answers = []
    get_session()  # loads the HTTP client and its certificates, which is not the hub's time

    def ask() -> None:
        with suppress(Exception):  # it is out of reach, the model is gated, or the name is none of the hub's
            answers.append(file_exists(name, "tokenizer_config.json") or file_exists(name, "config.json"))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(patience_s)
    return None if asking.is_alive() else any(answers)


def _download(name: str) -> Path:
    """Takes the commit of the model's config, as the engine does, since a mirror may not list the latest."""
    from huggingface_hub import file_exists, hf_hub_download, snapshot_download

    commit = None
    with suppress(Exception):  # snapshot_download says what is wrong
        if file_exists(name, "config.json"):  # a download would keep trying a hub that is out of reach
            commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=FILES))


def _as_served(message: dict[str, Any], knows_developer: bool) -> dict[str, Any]:
    """A message as a server hands it to the template."""
    message = deepcopy({name: value for name, value in message.items() if value is not None})
    if message.get("role") == "developer" and not knows_developer:
        message["role"] = "system"
    for call in message.get("tool_calls", ()):
        with suppress(KeyError, TypeError, ValueError):  # already an object, or no JSON
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return {"content": ""} | message
