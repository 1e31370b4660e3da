"""Puts a request into the client's form, and works out what the engine should see of it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import RequestOptions
from inferlab.contracts.reasoning import leaves_reasoning_open
from inferlab.contracts.requests import Chat, Request, Session
from inferlab.contracts.specs import ClientSpec, spec_of
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.stand_in import has_stand_in_ids

LONGEST_TEMPLATE = 1024  # tokens; only spares short texts from being counted
LONGEST_TAG = 32  # in characters or in tokens, with the space after it
BLOCK_TOKENS = 16  # prompts are compared in blocks, as a prefix cache does
NO_CHATS = (
    "the model is an encoder-decoder, which takes no chats, messages or system prompts. Set "
    "client=completions, and send plain text, which dataset.template can make of a row's fields."
)

Blocks = NDArray[np.uint32]


@dataclass(frozen=True, slots=True)
class Expected:
    """What the engine should see of a prompt, as far as that is known."""

    fingerprint: tuple[int, int]  # the same for the same prompt, in any process
    tokens: int | None = None
    blocks: Blocks | None = None
    is_estimate: bool = False  # counted by a tokenizer that may not be the server's
    checksum: int | None = None  # of its ids
    follows: int | None = None  # the index of the turn whose prompt and answer it holds
    is_rewritten: bool = False  # whether its ids do not begin with those of that turn
    opens_reasoning: bool | None = None  # whether it ends in a tag such as <think>; None if that is not known
    first_id: int = 0  # which `blocks` leave out


@dataclass(frozen=True)
class Preparer:
    """Prepares the requests of one workload."""

    client: ClientSpec
    tokenizer: Tokenizer
    counts_text: bool  # whether the tokenizer may be loaded just to count
    is_servers_own: bool  # whether the tokenizer is known to be the server's
    context_len: int | None
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # for every request, unless it has its own
    template_tokens: int = 0  # how many the client adds to a prompt of ids
    ids_as_text: bool = False  # true with a stand-in for the tokenizer, whose ids mean nothing to a server
    tokens_per_word: float = 1.0  # for a simulation, which takes a stand-in's ids as they are
    keeps_tokens: bool = False  # for every request
    encoder_decoder: bool = False

    @property
    def generates(self) -> bool:
        return self.client.generates

    @property
    def longest_answer(self) -> int | None:
        """Where an answer has a context of its own, in which the decoder's start token takes one place."""
        return self.context_len - 1 if self.encoder_decoder and self.context_len else None

    def as_sent(self, request: Request) -> Request:
        request = with_fields(request, self.extra_body)
        if self.keeps_tokens:
            request = replace(_with_own_seed(request), keeps_tokens=True)
        if self.ids_as_text and not isinstance(ids := request.prompt, str | Chat) and has_stand_in_ids(ids):
            request = replace(request, prompt=self.tokenizer.decode(ids), meant_tokens=len(ids))
        sent = self.client.prepare(request, self.tokenizer) if self.client.prepare else request
        if self.encoder_decoder and isinstance(sent.prompt, Chat):
            raise ConfigError(NO_CHATS)
        return sent

    def expect(self, sent: Request, before: Expected | None = None, *, count: bool = True) -> Expected:
        """`before` is of the turn that this one continues."""
        is_text = isinstance(sent.prompt, str | Chat)
        ids = np.asarray(() if is_text else sent.prompt, np.int64)
        data = ascii(sent.prompt).encode() if is_text else ids.tobytes()
        fingerprint = len(data), zlib.crc32(data)
        if not self.generates:
            return Expected(fingerprint, sent.meant_tokens if self.is_servers_own else None)
        if is_text:
            if not count or (encoded := self._ids(sent)) is None:
                return Expected(fingerprint, opens_reasoning=self._opens_reasoning(sent, []))
            ids = np.asarray(encoded, np.int64)
        meant = sent.meant_tokens or len(ids)
        is_estimate = is_text and not self.is_servers_own and (self.ids_as_text or meant == len(ids))
        if self.client.converts_tools and isinstance(sent.prompt, Chat) and sent.prompt.tools:
            is_estimate = True  # the server converts them back in its own way
        keep, options = self._kept_tokens(sent), sent.options
        if keep is not None and max(meant, len(ids)) > keep:
            fills_the_rest = options.truncate_prompt_tokens == -1 and not self.encoder_decoder
            if options.truncation_strategy == "turns" or fills_the_rest:
                return Expected(fingerprint)  # where the cut falls is the server's choice
            side = options.truncation_side or ("right" if self.encoder_decoder else "left")
            meant, ids = min(meant, keep), ids[:keep] if side == "right" else ids[-keep:]
        is_rewritten = False
        if before and before.checksum is not None:
            is_rewritten = before.checksum != zlib.crc32(ids[: before.tokens].data)
        checksum = fingerprint[1] if ids.nbytes == len(data) and not is_text else zlib.crc32(ids.data)
        opens = self._opens_reasoning(sent, ids[-LONGEST_TAG:].tolist())
        first_id = int(ids[0]) if len(ids) else 0
        return Expected(
            fingerprint, meant, hash_blocks(ids), is_estimate, checksum, None, is_rewritten, opens, first_id
        )

    def overflow(self, request: Request, prompt_tokens: int) -> int:
        """By how many tokens a request with so long a prompt overflows the context. 0 if it fits.

        Every check of a request against the context comes down to this one.
        """
        kept, room = self._kept_tokens(request) or prompt_tokens, self._room(request)
        return 0 if room is None else max(0, min(prompt_tokens, kept) - room)

    def excess(self, request: Request) -> int | None:
        """The overflow of a request as the dataset gave it. None if its prompt cannot be counted."""
        if (room := self._room(request)) is None or request.has_images:
            return None
        if not isinstance(request.prompt, str | Chat):
            return self.overflow(request, len(request.prompt) + self.template_tokens)
        if len(ascii(request.prompt)) + LONGEST_TEMPLATE <= room:  # a token is at least a byte
            return 0
        if (length := self._length(request)) is None:
            return self.overflow(request, 1) or None  # the output alone may be too long
        return self.overflow(request, length)

    def with_template_counted(self, options: RequestOptions) -> "Preparer":
        if not (self.counts_text and self.generates) or self.context_len is None:
            return self
        probe = self.tokenizer.encode("a")
        length = self._length(Request(probe, 1, options=options)) or len(probe)
        return replace(self, template_tokens=length - len(probe))

    def for_load(self, handle: Handle | None, sessions: Sequence[Session]) -> "Preparer":
        """With the client that is to send these sessions to this engine. A dry run has none."""
        if handle is None or self.client.for_load is None:
            return self
        return replace(self, client=spec_of(self.client.for_load(handle, sessions, self.as_sent), ClientSpec))

    def takes_ignore_eos(self, handle: Handle | None) -> bool:
        takes = self.client.takes_ignore_eos
        return self.generates and bool(handle is None or handle.simulation or takes is None or takes(handle))

    def _opens_reasoning(self, sent: Request, last_ids: list[int]) -> bool | None:
        """Only the server's own template can show that it does not."""
        if isinstance(sent.prompt, str):
            return leaves_reasoning_open(sent.prompt[-LONGEST_TAG:]) or None
        is_synthetic = sent.prefers_ignore_eos and not isinstance(sent.prompt, Chat)
        if is_synthetic or not (last_ids and self.counts_text):
            return None
        opens = leaves_reasoning_open(self.tokenizer.decode(last_ids, skip_special_tokens=False))
        return opens or (False if self.is_servers_own and isinstance(sent.prompt, Chat) else None)

    def _length(self, request: Request) -> int | None:
        """A prompt's length before any truncation, if it can be counted."""
        sent = self.as_sent(request)
        ids = self._ids(sent) if self.generates else None
        return sent.meant_tokens or (None if ids is None else len(ids))

    def _room(self, request: Request) -> int | None:
        """The tokens that its output leaves for its prompt, if the context length is known."""
        if self.context_len is None or self.encoder_decoder:
            return self.context_len
        return self.context_len - request.output_len * self.generates

    def _kept_tokens(self, request: Request) -> int | None:
        keep, room = request.options.truncate_prompt_tokens, self._room(request)
        if keep == -1:
            return None if room is None else max(1, room)
        return keep

    def _ids(self, request: Request) -> Sequence[int] | None:
        is_unknown = request.has_images or (not self.counts_text and request.meant_tokens is None)
        return None if is_unknown and isinstance(request.prompt, str | Chat) else self._encoded(request)

    def _encoded(self, request: Request) -> Sequence[int]:
        prompt, fields = request.prompt, request.options.extra_body
        if not isinstance(prompt, str | Chat):
            return prompt
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, add_special_tokens=fields.get("add_special_tokens", True))
        if not (self.tokenizer.has_chat_template or self.is_servers_own):
            return self.tokenizer.encode(prompt.as_text(), add_special_tokens=False)
        tools = fields.get("tools", list(prompt.tools)) or None
        return self.tokenizer.encode_chat(
            prompt.messages, **{"tools": tools, **(fields.get("chat_template_kwargs") or {})}
        )


def with_fields(request: Request, fields: Mapping[str, Any]) -> Request:
    """With more fields in its body, unless the user has set or removed them."""
    if not fields:
        return request
    options = replace(request.options, extra_body={**fields, **request.options.extra_body})
    return replace(request, options=options)


def _with_own_seed(request: Request) -> Request:
    """Requests with one seed share their random draws, so their samples would be no independent evidence."""
    fields = request.options.extra_body
    if not isinstance(seed := fields.get("seed"), int) or seed < 0:
        return request
    own = zlib.crc32(repr((seed, request.session, request.turn)).encode()) >> 1  # some servers take 31 bits
    return replace(request, options=replace(request.options, extra_body=fields | {"seed": own}))


def hash_blocks(ids: NDArray[np.int64]) -> Blocks:
    """A hash of the prompt up to the end of each whole block. A collision only makes the check laxer."""
    whole = len(ids) // BLOCK_TOKENS * BLOCK_TOKENS
    terms = np.arange(0, whole << 32, 1 << 32, dtype=np.uint64)
    terms += np.asarray(ids[:whole], np.int64).view(np.uint64)
    terms[:1] = 0  # a server that truncates may or may not put its start token here
    terms *= np.uint64(0x9E3779B97F4A7C15)
    terms ^= terms >> np.uint64(29)
    sums = np.einsum("bt->b", terms.reshape(-1, BLOCK_TOKENS)).cumsum()  # quicker than `sum` on short rows
    return np.asarray(sums * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32), dtype=np.uint32)
