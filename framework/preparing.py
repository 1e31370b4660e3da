"""Puts a request into the client's form, and works out what the engine should see of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from inferlab.contracts import Client
from inferlab.options import RequestOptions
from inferlab.records import Chat, Request
from inferlab.sharing import Blocks, hash_blocks
from inferlab.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prepared:
    """A request as it is sent, and what the engine should see of it, as far as that is known."""

    request: Request
    expected_tokens: int | None = None
    blocks: Blocks | None = None


@dataclass(frozen=True)
class Preparer:
    """Prepares the requests of one workload."""

    client: Client
    tokenizer: Tokenizer
    counts_text: bool  # whether the tokenizer may be loaded just to count
    context_len: int | None

    def prepare(self, request: Request) -> Prepared:
        request = self._as_sent(request)
        ids = self._ids(request)
        if ids is None:
            return Prepared(request)
        meant = request.meant_tokens or len(ids)
        keep = self.kept_tokens(request)
        if keep is None or max(meant, len(ids)) <= keep:
            return Prepared(request, meant, hash_blocks(ids))
        options = request.options
        if options.truncation_strategy == "turns" or options.truncate_prompt_tokens == -1:
            return Prepared(request)  # where the cut falls is the server's choice
        if options.truncation_side == "right":
            return Prepared(request, min(meant, keep), hash_blocks(ids[:keep]))
        return Prepared(request, min(meant, keep), hash_blocks(ids[-keep:]))

    def length(self, request: Request) -> int | None:
        """A prompt's length before any truncation, if it can be counted."""
        request = self._as_sent(request)
        ids = self._ids(request)
        return None if ids is None else request.meant_tokens or len(ids)

    def template_tokens(self, options: RequestOptions) -> int:
        """How many tokens the client adds to a prompt of ids, if they can be counted."""
        if not self.counts_text:
            return 0
        probe = self.tokenizer.encode("a")
        return (self.length(Request(probe, 1, options=options)) or len(probe)) - len(probe)

    def kept_tokens(self, request: Request) -> int | None:
        keep = request.options.truncate_prompt_tokens
        if keep == -1:
            return self.context_len and max(1, self.context_len - request.output_len)
        return keep

    def _as_sent(self, request: Request) -> Request:
        prepare = getattr(self.client, "prepare", None)
        return prepare(request, self.tokenizer) if prepare else request

    def _ids(self, request: Request) -> Sequence[int] | None:
        prompt, fields = request.prompt, request.options.extra_body
        if not isinstance(prompt, str | Chat):
            return prompt
        if not self.counts_text and request.meant_tokens is None:
            return None
        if isinstance(prompt, Chat):
            template_options = {
                "tools": fields.get("tools") or None,
                **fields.get("chat_template_kwargs", {}),
            }
            return self.tokenizer.encode_chat(prompt.messages, **template_options)
        return self.tokenizer.encode(prompt, add_special_tokens=fields.get("add_special_tokens", True))
