"""Puts a request into the client's form, and works out what the engine should see of it."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inferlab.contracts.options import RequestOptions
from inferlab.contracts.protocols import Client, PreparingClient
from inferlab.contracts.requests import Chat, Request
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.sharing import Blocks, hash_blocks

LONGEST_TEMPLATE = 1024  # tokens; only spares short texts from being counted


@dataclass(frozen=True, slots=True)
class Expected:
    """What the engine should see of a prompt, as far as that is known."""

    fingerprint: tuple[int, int]  # the same for the same prompt, in any process
    tokens: int | None = None
    blocks: Blocks | None = None
    is_estimate: bool = False  # counted by a tokenizer that may not be the server's


@dataclass(frozen=True)
class Prepared:
    request: Request  # as it is sent
    expected: Expected


@dataclass(frozen=True)
class Preparer:
    """Prepares the requests of one workload."""

    client: Client
    tokenizer: Tokenizer
    counts_text: bool  # whether the tokenizer may be loaded just to count
    is_servers_own: bool  # whether the tokenizer is known to be the server's
    context_len: int | None

    def prepare(self, request: Request) -> Prepared:
        request = self._as_sent(request)
        is_text = isinstance(request.prompt, str | Chat)
        ids = self._ids(request)
        data = ascii(request.prompt).encode() if is_text else np.asarray(ids, np.int64).tobytes()
        fingerprint = len(data), zlib.crc32(data)
        if ids is None:
            return Prepared(request, Expected(fingerprint))
        meant = request.meant_tokens or len(ids)
        is_estimate = is_text and not self.is_servers_own and meant == len(ids)
        keep, options = self._kept_tokens(request), request.options
        if keep is not None and max(meant, len(ids)) > keep:
            if options.truncation_strategy == "turns" or options.truncate_prompt_tokens == -1:
                return Prepared(request, Expected(fingerprint))  # where the cut falls is the server's choice
            meant, ids = min(meant, keep), ids[:keep] if options.truncation_side == "right" else ids[-keep:]
        return Prepared(request, Expected(fingerprint, meant, hash_blocks(ids), is_estimate))

    def excess(self, request: Request, template_tokens: int) -> int | None:
        """By how many tokens a prompt and its output are too long for the context, if that is known."""
        if self.context_len is None:
            return None
        room = self.context_len - request.output_len
        if not isinstance(request.prompt, str | Chat):
            length: int | None = len(request.prompt) + template_tokens
        elif len(ascii(request.prompt)) + LONGEST_TEMPLATE <= room:  # a token is at least a byte
            return 0
        else:
            length = self._length(request)
        if length is None:
            return 1 - room if room < 1 else None
        return max(0, min(length, self._kept_tokens(request) or length) - room)

    def template_tokens(self, options: RequestOptions) -> int:
        """How many tokens the client adds to a prompt of ids, if they can be counted."""
        if not self.counts_text or self.context_len is None:
            return 0
        probe = self.tokenizer.encode("a")
        return (self._length(Request(probe, 1, options=options)) or len(probe)) - len(probe)

    def _length(self, request: Request) -> int | None:
        """A prompt's length before any truncation, if it can be counted."""
        request = self._as_sent(request)
        ids = self._ids(request)
        return None if ids is None else request.meant_tokens or len(ids)

    def _kept_tokens(self, request: Request) -> int | None:
        keep = request.options.truncate_prompt_tokens
        if keep == -1:
            return self.context_len and max(1, self.context_len - request.output_len)
        return keep

    def _as_sent(self, request: Request) -> Request:
        return (
            self.client.prepare(request, self.tokenizer)
            if isinstance(self.client, PreparingClient)
            else request
        )

    def _ids(self, request: Request) -> Sequence[int] | None:
        prompt, fields = request.prompt, request.options.extra_body
        if not isinstance(prompt, str | Chat):
            return prompt
        if not self.counts_text and request.meant_tokens is None:
            return None
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, add_special_tokens=fields.get("add_special_tokens", True))
        if not (self.tokenizer.has_chat_template or self.is_servers_own):
            return self.tokenizer.encode(prompt.as_text(), add_special_tokens=False)
        tools = fields.get("tools", list(prompt.tools)) or None
        return self.tokenizer.encode_chat(
            prompt.messages, **{"tools": tools, **(fields.get("chat_template_kwargs") or {})}
        )
