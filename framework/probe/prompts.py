"""Makes the probe's requests from their lengths. No prompt is that of another probe."""

import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from inferlab.config.registry import discover
from inferlab.contracts.protocols import PromptSource
from inferlab.contracts.requests import Chat, DatasetContext, Prompt, Request, Session
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.measure.point import Point
from inferlab.measure.stand_in import StandInTokenizer
from inferlab.probe.settings import SETTINGS

CHUNK_TOKENS = 64  # prompts share whole chunks


@dataclass(frozen=True, eq=False)
class Ask:
    """A request that is planned."""

    prompt_tokens: int
    output_tokens: int
    wait_s: float = 0.0  # from the start of the load or, for a later turn, from the last answer
    repeats: "Ask | None" = None  # its prompt begins with the first `shared_tokens` of this one's
    shared_tokens: int = 0
    continues: bool = False  # its prompt follows the turn before, and that one's answer
    messages: int = 0  # with any, it is a conversation in which each has one token
    key: int = field(default_factory=lambda: secrets.randbits(48))

    @property
    def keys(self) -> list[int]:
        """One for each chunk of its prompt."""
        shared = self.repeats.keys[: self.shared_tokens // CHUNK_TOKENS] if self.repeats else []
        return shared + [
            self.key << 16 | n for n in range(len(shared), -(-self.prompt_tokens // CHUNK_TOKENS))
        ]


class Prompts:
    """A dataset of whatever `planned` holds. One source makes all its loads, so they can share prefixes."""

    def __init__(self, point: Point) -> None:
        self.planned: list[list[Ask]] = []  # each session's turns
        self.tokenizer: Tokenizer | None = None  # of its first load
        if point.dataset_spec.source is None:
            point = replace(point, dataset=discover().find("dataset", SETTINGS.dataset)())
        self._point = point
        self._source: PromptSource | None = None

    @property
    def are_words(self) -> bool:
        return isinstance(self.tokenizer, StandInTokenizer)

    def suit_speculation(self) -> None:
        if (suited := self._point.for_speculation()) is not self._point:
            self._point, self._source = suited, None

    def requests(self, context: DatasetContext) -> Iterator[Session]:
        if self._source is None:
            assert self._point.dataset_spec.source is not None
            own = replace(context, tokenizer=self.tokenizer or context.tokenizer)
            self._source, self.tokenizer = self._point.dataset_spec.source(own), own.tokenizer
        for first, *later in self.planned:
            yield Session([replace(self._request(first), arrival_s=first.wait_s), *map(self._request, later)])

    def _request(self, ask: Ask) -> Request:
        assert self._source is not None and self.tokenizer is not None
        if ask.messages:
            roles = itertools.islice(itertools.cycle(("user", "assistant")), ask.messages)
            return Request(Chat([{"role": role, "content": "the"} for role in roles]), ask.output_tokens)
        ids = self._source.prompt(ask.keys, CHUNK_TOKENS, ask.prompt_tokens)
        prompt: Prompt = self.tokenizer.decode(ids) if self.are_words else ids
        return Request(
            prompt, ask.output_tokens, prefers_ignore_eos=True, delay_s=ask.wait_s, continues=ask.continues
        )
