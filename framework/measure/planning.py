"""Turns a point into the requests to send and their times, and refuses what could not be measured."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from inferlab.contracts.engines import DEFAULT_MODEL, Handle
from inferlab.contracts.errors import ConfigError
from inferlab.contracts.options import LoadOptions, RequestOptions
from inferlab.contracts.requests import Chat, DatasetContext, Prompt, Request
from inferlab.contracts.tokenizer import Tokenizer, TokenizerMissing
from inferlab.measure.point import Point
from inferlab.measure.preparing import Preparer

DEFAULT_CONCURRENCY = 4


@dataclass(frozen=True)
class Workload:
    """The requests in sending order, with every `auto` of the options decided."""

    requests: list[Request]
    due_s: list[float] | None  # None: each is sent when a slot comes free
    load: LoadOptions
    preparer: Preparer
    cap_is_set: bool = False  # by the user, rather than by default

    @property
    def options(self) -> RequestOptions:
        return self.requests[0].options

    @property
    def cap(self) -> int | None:
        return self.load.concurrency if isinstance(self.load.concurrency, int) else None

    def salted(self, salt: int) -> "Workload":
        """With a `cache_salt`, under which a server finds nothing that it cached under another."""
        options = replace(self.options, extra_body={"cache_salt": f"{salt:x}", **self.options.extra_body})
        return replace(self, requests=[replace(request, options=options) for request in self.requests])

    def warmups(self, salt: int) -> "Workload":
        """Requests of the same sizes, shuffled so that they put nothing of the measured ones in a cache."""
        shuffler = random.Random(salt)
        models = (self.requests[index % len(self.requests)] for index in range(self.load.warmups))
        requests = [replace(request, prompt=_shuffled(request.prompt, shuffler)) for request in models]
        load = replace(self.load, concurrency=self.cap or DEFAULT_CONCURRENCY, duration_s=None, workers=1)
        return Workload(requests, None, load, self.preparer)


def build_workload(
    point: Point,
    handle: Handle | None,
    salt: int = 0,
    note: Callable[[str], None] = lambda message: None,
    announce: Callable[[str], None] = lambda message: None,
) -> Workload:
    """With no handle yet, this raises TokenizerUnknown where the model's tokenizer is first needed."""
    tokenizer = _tokenizer(point.tokenizer or (handle.model if handle else None), Path.cwd())
    context = DatasetContext(point.seed, tokenizer, salt=salt, note=note, announce=announce)
    try:
        return _build(point, handle, context)
    except TokenizerMissing:
        if point.tokenizer or handle is None or _tells_its_model(handle):
            raise
        # Nobody has a hosted model's tokenizer. Any other makes text of about the right length, but no ids.
        workload = _build(point, handle, replace(context, tokenizer=_tokenizer(DEFAULT_MODEL, Path.cwd())))
        if not isinstance(workload.preparer.prepare(workload.requests[0]).request.prompt, str | Chat):
            raise
        return workload


def _build(point: Point, handle: Handle | None, context: DatasetContext) -> Workload:
    tokenizer = context.tokenizer
    preparer = Preparer(
        point.client,
        tokenizer,
        counts_text=point.tokenizer is not None or (handle is not None and tokenizer.on_disk),
        is_servers_own=handle is not None and (tokenizer.name == handle.model or _tells_its_model(handle)),
        context_len=handle.context_len if handle else None,
    )
    options = point.request
    template_tokens = preparer.template_tokens(options)

    def excess(request: Request) -> int | None:
        return preparer.excess(replace(request, options=options), template_tokens)

    if preparer.context_len is not None and options.truncate_prompt_tokens is None:
        context = replace(context, context_len=preparer.context_len - template_tokens)
    requests = list(point.dataset.requests(replace(context, excess=excess)))
    if not requests:
        raise ConfigError("the dataset holds no request to send")
    if options.ignore_eos is None:
        options = replace(options, ignore_eos=requests[0].prefers_ignore_eos)
    requests = [replace(request, options=options) for request in requests]

    load = _decide(point.load, requests)
    if load.self_timed:
        requests.sort(key=lambda request: request.arrival_s or 0.0)
    preparer.prepare(requests[0])  # a client that cannot send these says so now
    _check_lengths(requests, preparer, template_tokens)
    return Workload(
        requests, _due_times(requests, load, point.seed), load, preparer, point.load.concurrency != "auto"
    )


@lru_cache(maxsize=4)  # loading one takes longer than checking a point
def _tokenizer(name: str | None, working_dir: Path) -> Tokenizer:
    return Tokenizer(name)


def _tells_its_model(handle: Handle) -> bool:
    """Whether the engine runs open weights, for which `tokenizer` is then taken to be the right one."""
    return handle.pid is not None or bool(handle.facts)


def _decide(load: LoadOptions, requests: list[Request]) -> LoadOptions:
    has_times = all(request.arrival_s is not None for request in requests)
    if load.self_timed and not has_times:
        raise ConfigError("load.self_timed needs a dataset with arrival times, such as timed_trace")
    self_timed = has_times and load.rate is None if load.self_timed is None else load.self_timed
    concurrency = load.concurrency
    if concurrency == "auto":
        concurrency = None if self_timed or load.rate else DEFAULT_CONCURRENCY
    return replace(load, self_timed=self_timed, concurrency=concurrency)


def _due_times(requests: list[Request], load: LoadOptions, seed: int) -> list[float] | None:
    if load.self_timed:
        first = requests[0].arrival_s or 0.0
        return [(request.arrival_s or 0.0) - first for request in requests]
    if load.rate is None:
        return None
    mean_gap_s = 1 / load.rate
    gaps = np.random.default_rng(seed).gamma(load.burstiness, mean_gap_s / load.burstiness, len(requests) - 1)
    return [0.0, *gaps.cumsum().tolist()]


def _check_lengths(requests: list[Request], preparer: Preparer, template_tokens: int) -> None:
    limit = preparer.context_len
    if limit is None:
        return
    if (keep := requests[0].options.truncate_prompt_tokens or 0) > limit:
        raise ConfigError(
            f"request.truncate_prompt_tokens is {keep}, past the model's context of {limit} tokens"
        )
    excesses = (preparer.excess(request, template_tokens) for request in requests)
    if too_long := [(index, excess) for index, excess in enumerate(excesses) if excess]:
        index, excess = too_long[0]
        output_len = requests[index].output_len
        raise ConfigError(
            f"{len(too_long)} of {len(requests)} requests do not fit the model's context of {limit} tokens. "
            f"The first is request {index}, with a prompt of {limit + excess - output_len} and an output of "
            f"{output_len}. Shorten them, or set request.truncate_prompt_tokens."
        )


def _shuffled(prompt: Prompt, shuffler: random.Random) -> Prompt:
    def shuffle_words(text: str) -> str:
        words = text.split(" ")
        shuffler.shuffle(words)
        return f"{shuffler.randrange(1000)} {' '.join(words)}"[: len(text)]

    if isinstance(prompt, str):
        return shuffle_words(prompt)
    if isinstance(prompt, Chat):
        messages = [
            message | {"content": shuffle_words(text)}
            if isinstance(text := message.get("content"), str)
            else message
            for message in prompt.messages
        ]
        return replace(prompt, messages=messages)
    first, *rest = prompt  # the first may be the start token
    shuffler.shuffle(rest)
    return [first, *rest]
