"""Takes the place of a client's connection and of the server's tokenizer, where the engine is simulated."""

import hashlib
import zlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import astuple, dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from inferlab.contracts.engines import Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.protocols import Send
from inferlab.contracts.records import Choice, Record
from inferlab.contracts.requests import Chat, Request, Session
from inferlab.contracts.simulations import ChatTemplate, Simulation, Tokenized
from inferlab.measure.affinity import blocks_of
from inferlab.measure.preparing import BLOCK_TOKENS, Blocks, Expected, Preparer, hash_blocks
from inferlab.measure.stand_in import FIRST_ID, WORDS, StandInTokenizer

Ids = NDArray[np.int64]


def for_simulation(preparer: Preparer, sessions: Sequence[Session], simulation: Simulation) -> Preparer:
    """It prepares requests as the client does, and then hands them to the handle's simulation."""
    requests = [request for session in sessions for request in session.requests()]
    if not preparer.generates:
        raise ConfigError("a simulation predicts only requests that generate text. Use client=completions")
    if requests[0].options.has_catalog:
        raise ConfigError(
            "a simulation cannot predict a search of a catalog, as its steps depend on the model's answers. "
            "Unset request.catalog and request.choices_path, or measure the server"
        )
    tokenizing = Tokenizing(
        **vars(preparer),
        template=simulation.chat_template,
        live_sessions=frozenset(request.session for request in requests if request.continues),
        own_prompts={id(request.prompt): request for request in requests},
    )
    return replace(tokenizing, client=replace(preparer.client, connect=tokenizing.connect))


@dataclass(frozen=True, kw_only=True)
class Tokenizing(Preparer):
    """Reading prompts is most of a simulation's work, so it keeps what it has worked out of each."""

    template: ChatTemplate  # for where prompts are counted in words
    live_sessions: frozenset[int]  # those whose turns carry the answers before them
    own_prompts: dict[int, Request] = field(repr=False)  # the dataset's, by their `id`, which this keeps true
    _expected: dict[Hashable, Expected] = field(default_factory=dict, repr=False)
    _seen: dict[Hashable, tuple[int, Blocks]] = field(default_factory=dict, repr=False)

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        async def send(request: Request) -> Record:
            assert handle.simulation is not None
            return await handle.simulation.answer(request, self._tokenized(request))

        return nullcontext(send)

    def expect(self, sent: Request, before: Expected | None = None, *, count: bool = True) -> Expected:
        if before or not count:
            return super().expect(sent, before, count=count)
        if (key := self._key(sent)) not in self._expected:
            self._expected[key] = super().expect(sent)
        return self._expected[key]

    def hashed(self, request: Request) -> Blocks:
        """The `blocks_of` its prompt. Synthetic ids are then made only once."""
        is_as_given = not (isinstance(request.prompt, str | Chat) or request.options.truncate_prompt_tokens)
        blocks = self.expect(request).blocks if is_as_given else None
        return blocks_of(request.prompt) if blocks is None else blocks

    def _key(self, sent: Request) -> Hashable:
        prompt = sent.prompt
        if id(prompt) in self.own_prompts:
            return id(prompt), sent.output_len
        data = ascii(prompt).encode() if isinstance(prompt, str | Chat) else np.asarray(prompt).tobytes()
        return hashlib.blake2b(data, digest_size=16).digest(), sent.output_len

    def _tokenized(self, sent: Request) -> Tokenized:
        if sent.session not in self.live_sessions:
            tokens, blocks = self._prompt(sent)
            # No prompt repeats this answer, so it only takes room in the cache.
            more = (tokens + sent.output_len) // BLOCK_TOKENS - len(blocks)
            unshared = np.full(more, zlib.crc32(blocks[-1:].data, sent.session), np.uint32)
            return Tokenized(tokens, np.concatenate([blocks, unshared]), Choice())
        ids = self._server_ids(sent)
        answer, answer_ids = self._filler(sent, seed=zlib.crc32(ids.data))
        prompt, whole = self._stretched(ids), self._stretched(np.concatenate([ids, answer_ids]))
        kept = self._kept(sent, prompt)
        return Tokenized(len(kept), _blocks(np.concatenate([kept, whole[len(prompt) :]])), answer)

    def _prompt(self, sent: Request) -> tuple[int, Blocks]:
        expected = self.expect(sent)
        if expected.blocks is not None and self.tokens_per_word == 1 and sent.meant_tokens is None:
            return expected.tokens or 0, expected.blocks ^ np.uint32(expected.first_id)
        if (key := self._key(sent)) not in self._seen:
            ids = self._kept(sent, self._stretched(self._server_ids(sent)))
            self._seen[key] = len(ids), _blocks(ids)
        return self._seen[key]

    def _server_ids(self, sent: Request) -> Ids:
        """Images are left out."""
        if isinstance(chat := sent.prompt, Chat) and chat.has_images:
            sent = replace(sent, prompt=replace(chat, messages=list(map(_without_images, chat.messages))))
        if isinstance(sent.prompt, Chat) and isinstance(self.tokenizer, StandInTokenizer):
            return np.array(self._templated(sent.prompt), np.int64)
        return np.ascontiguousarray(self._encoded(sent), np.int64)

    def _templated(self, chat: Chat) -> list[int]:
        """Its words, among as many others as the server's template has tokens."""
        opening, ending = ([FIRST_ID] * round(n / self.tokens_per_word) for n in astuple(self.template))
        ids = opening + self.tokenizer.encode(replace(chat, messages=[]).as_text())
        for message in chat.messages:
            ids += self.tokenizer.encode(Chat([message]).as_text()) + ending
        return ids

    def _stretched(self, ids: Ids) -> Ids:
        """Words, repeated to be as many as the server's tokens. Prompts that began alike still do."""
        stretch = self.tokens_per_word
        if stretch == 1 or not len(ids) or ids[0] < FIRST_ID:  # a dataset's own ids are the model's
            return ids
        return ids.take((np.arange(round(len(ids) * stretch)) / stretch).astype(np.intp), mode="clip")

    def _kept(self, sent: Request, ids: Ids) -> Ids:
        if (keep := self._kept_tokens(sent)) is None:
            return ids
        return ids[:keep] if sent.options.truncation_side == "right" else ids[-keep:]

    def _filler(self, sent: Request, seed: int) -> tuple[Choice, Ids]:
        """Common words, which any server takes, and the ids that they have in the next turn's prompt."""
        is_chat, tokenizer = isinstance(sent.prompt, Chat), self.tokenizer
        count = max(1, round(sent.output_len / self.tokens_per_word))
        text = "".join(WORDS[word] for word in np.random.default_rng(seed).integers(len(WORDS), size=count))
        text = text.lstrip() if is_chat else text  # as many templates would
        if isinstance(tokenizer, StandInTokenizer):
            return Choice(text), np.array(tokenizer.encode(text), np.int64)
        ids = tokenizer.encode(text, add_special_tokens=False)[:count]
        return Choice(tokenizer.decode(ids), ids if len(ids) == count else ()), np.array(ids, np.int64)


def _blocks(ids: Ids) -> Blocks:
    """With the first id, as prompts that differ only there share nothing on a server."""
    return hash_blocks(ids) ^ np.uint32(ids[0] if len(ids) else 0)


def _without_images(message: dict[str, object]) -> dict[str, object]:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": "".join(part.get("text", "") for part in parts)}
