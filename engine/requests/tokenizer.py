"""A model's tokenizer, chat template and EOS tokens."""

import inspect
import json
import re
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.requests.conversation import Conversation, Message
from inferlab.engine.requests.params import Params
from inferlab.readers.sentencepiece import backend_of, target_backend_of

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {
    0x100 + rank: byte for rank, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's fallback
LONG_IDS = 4096  # more are decoded by the batch call, which lets go of the GIL
_NAMES_DEVELOPER = re.compile("['\"]developer['\"]")
_TEKKEN_TOKENS: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_NO_PLACE = "this model's chat template has no place for them. Leave them out, or serve another model."


class Tokenizer:
    """Turns text into ids and back. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        try:
            self._wrapper = _load(folder)
            self._backend = backend_of(self._wrapper)
        except Exception as error:  # each file format fails with a type of its own
            reason = " ".join(str(error).split())
            raise SetupError(f"the tokenizer in {folder} cannot be loaded: {reason}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        if not self.encode("a"):
            raise SetupError(f"{folder} has no tokenizer. Add the model's tokenizer.json.")

        sample = self._backend.encode("a")
        own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
        # What the tokenizer puts around a text, such as a start token.
        self.opening: list[int] = sample.ids[: own[0]]
        self.closing: list[int] = sample.ids[own[-1] + 1 :]
        self.eos_id: int | None = self._wrapper.eos_token_id
        self.unknown: str | None = self._wrapper.unk_token  # stands for what no token spells
        self.eos_ids = _eos_ids(folder, self.eos_id)
        self.id_of: Callable[[str], int | None] = self._backend.token_to_id
        self.vocab: Callable[[], dict[str, int]] = self._backend.get_vocab
        self.kind = type(self._wrapper).__name__.partition("Tokenizer")[0]  # such as "Marian"
        self.tgt_lang: str | None = self._wrapper.init_kwargs.get("tgt_lang")
        self._strips_start = not self.decode(self.encode(" a")).startswith(" ")

        added = self._backend.get_added_tokens_decoder()
        self.special = {token.content: token_id for token_id, token in added.items() if token.special}
        self.pieces = Pieces(self._backend, hidden=[])
        self._pieces_without_special = Pieces(self._backend, hidden=list(self.special.values()))
        self._reserved = {"messages", *inspect.signature(self._wrapper.apply_chat_template).parameters}

    def encode(self, text: str, param: str = "prompt") -> list[int]:
        """The text's own ids, with nothing around them."""
        _check_unicode(text, param)
        # Unlike encode, the batch call lets go of the GIL, so that the step loop runs on.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_answers(self, texts: list[str]) -> list[list[int]]:
        return [
            found.ids for found in self._target_backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def token_starts(self, text: str) -> list[int]:
        """Where in `text` each of its tokens starts."""
        return [start for start, _ in self._backend.encode_batch([text], add_special_tokens=False)[0].offsets]

    def decode(self, ids: list[int]) -> str:
        """The text of ids that start a sequence, special tokens included."""
        if len(ids) > LONG_IDS:
            return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])
        return str(self._wrapper.decode(ids, clean_up_tokenization_spaces=False))

    def pieces_for(self, params: Params) -> "Pieces":
        return self._pieces_without_special if params.skip_special_tokens else self.pieces

    def drops_first_space(self, params: Params) -> bool:
        """SentencePiece puts a space before a text, and takes it off again."""
        return self._strips_start and not params.continues_prompt

    def render(self, chat: Conversation, messages: list[Message]) -> str:
        """`messages`, which are the chat's or some of them, through the chat template."""
        if not self._wrapper.chat_template:
            raise RequestError("this model has no chat template. Send it a prompt instead.", "messages")
        if reserved := self._reserved & chat.chat_template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        try:
            template = self._wrapper.get_chat_template(tools=chat.tools or None)
            text = self._apply(template, chat, messages, chat.tools)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"messages: the chat template refuses them: {error}", "messages") from error
        if chat.tools and text == self._without_tools(template, chat, messages):
            raise RequestError(f"tools: {_NO_PLACE}", "tools")
        if "tool_calls" not in template and any(message.tool_calls for message in messages):
            raise RequestError(f"messages hold tool_calls: {_NO_PLACE}", "messages")
        return text

    def _apply(
        self, template: str, chat: Conversation, messages: list[Message], tools: list[dict[str, Any]]
    ) -> str:
        renamed = {} if _NAMES_DEVELOPER.search(template) else {"developer": "system"}
        text: str = self._wrapper.apply_chat_template(
            [one.for_template() | {"role": renamed.get(one.role, one.role)} for one in messages],
            tools=tools or None,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            **chat.chat_template_kwargs,
        )
        return text

    def _without_tools(self, template: str, chat: Conversation, messages: list[Message]) -> str | None:
        """A template may name `tools` and still leave them out, so only its text can tell."""
        try:
            return self._apply(template, chat, messages, tools=[])
        except Exception:  # it cannot do without them
            return None

    @cached_property
    def _target_backend(self) -> Any:
        return target_backend_of(self._wrapper)

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters."""
        return max(map(len, self.vocab()))


class Pieces(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out when it is first seen.

    They do not depend on the tokens around it, so detokenizing is a look-up and a UTF-8 decoder.
    An id past the tokenizer's vocabulary, which a model's may exceed, adds nothing.
    """

    def __init__(self, backend: Any, hidden: list[int]) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._backend = backend
        # SentencePiece drops the space that a sequence starts with, so tokens are decoded after another.
        self._before = backend.encode("a", add_special_tokens=False).ids
        self._before_len = len(backend.decode(self._before, skip_special_tokens=False))

    def __missing__(self, token_id: int) -> bytes:
        text = self._backend.decode([*self._before, token_id], skip_special_tokens=False)[self._before_len :]
        piece: bytes = text.encode()
        if "\ufffd" in text:  # part of a character: only the token's name tells which bytes
            name = self._backend.id_to_token(token_id)
            if fallback := _BYTE_TOKEN.fullmatch(name):
                piece = bytes.fromhex(fallback[1])
            elif "\ufffd" not in name:
                piece = name.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
        self[token_id] = piece
        return piece


def _load(folder: Path) -> Any:
    if not (folder / "tekken.json").is_file():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*sacremoses")  # Marian's asks for it, and never calls it
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # AutoTokenizer would hand Mistral's Tekken to mistral-common, if installed, which has no backend for us.
    # The tokenizer.json beside it may split text by a wrong pattern, and tekken.json names no start token.
    named = {} if (folder / "tokenizer.json").is_file() else _TEKKEN_TOKENS
    return PreTrainedTokenizerFast.from_pretrained(folder, fix_mistral_regex=True, **named)


def _eos_ids(folder: Path, tokenizers_own: int | None) -> frozenset[int]:
    """Checkpoints spread their EOS tokens over three files, and each of them counts."""
    named = [tokenizers_own]
    for path in (folder / "config.json", folder / "generation_config.json"):
        try:
            config = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from error
        for section in (config, config.get("text_config") or {}):
            ids = section.get("eos_token_id")
            named += ids if isinstance(ids, list) else [ids]
    return frozenset(token_id for token_id in named if token_id is not None)


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{param} is not valid Unicode: it holds a lone surrogate", param) from error
