"""Turns a point into the requests to send and their times, and refuses what could not be measured."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from inferlab.errors import ConfigError
from inferlab.options import LoadOptions, RequestOptions
from inferlab.point import Point
from inferlab.preparing import Preparer
from inferlab.records import Chat, DatasetContext, Handle, Prompt, Request
from inferlab.tokenizer import Tokenizer

DEFAULT_CONCURRENCY = 4
LONGEST_TEMPLATE = 1024  # tokens; only spares short texts from being counted twice


@dataclass(frozen=True)
class Workload:
    """The requests in sending order, with every `auto` of the options decided."""

    requests: list[Request]
    due_s: list[float] | None  # None: each is sent when a slot comes free
    load: LoadOptions
    preparer: Preparer

    @property
    def options(self) -> RequestOptions:
        return self.requests[0].options

    @property
    def cap(self) -> int | None:
        return self.load.concurrency if isinstance(self.load.concurrency, int) else None

    def warmups(self, salt: int) -> "Workload":
        """Requests of the same sizes, shuffled so that they put nothing of the measured ones in a cache."""
        shuffler = random.Random(salt)
        models = (self.requests[index % len(self.requests)] for index in range(self.load.warmups))
        requests = [replace(request, prompt=_shuffled(request.prompt, shuffler)) for request in models]
        load = replace(self.load, concurrency=self.cap or DEFAULT_CONCURRENCY, duration_s=None, workers=1)
        return Workload(requests, None, load, self.preparer)


def build_workload(
    point: Point, handle: Handle | None, salt: int = 0, note: Callable[[str], None] = lambda message: None
) -> Workload:
    """With no handle yet, this raises TokenizerUnknown where the model's tokenizer is first needed."""
    tokenizer = Tokenizer(point.tokenizer or (handle.model if handle else None))
    context_len = handle.context_len if handle else None
    counts_text = point.tokenizer is not None or (handle is not None and tokenizer.on_disk)
    preparer = Preparer(point.client, tokenizer, counts_text, context_len)

    room = None
    if context_len is not None and point.request.truncate_prompt_tokens is None:
        room = context_len - preparer.template_tokens(point.request)
    requests = list(point.dataset.requests(DatasetContext(point.seed, tokenizer, room, salt, note)))
    if not requests:
        raise ConfigError("the dataset holds no request to send")
    options = point.request
    if options.ignore_eos is None:
        options = replace(options, ignore_eos=requests[0].prefers_ignore_eos)
    requests = [replace(request, options=options) for request in requests]

    load = _decide(point.load, requests)
    if load.self_timed:
        requests.sort(key=lambda request: request.arrival_s or 0.0)
    preparer.prepare(requests[0])  # a client that cannot send these says so now
    _check_lengths(requests, preparer)
    return Workload(requests, _due_times(requests, load, point.seed), load, preparer)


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


def _check_lengths(requests: list[Request], preparer: Preparer) -> None:
    limit = preparer.context_len
    if limit is None:
        return
    if (keep := requests[0].options.truncate_prompt_tokens or 0) > limit:
        raise ConfigError(
            f"request.truncate_prompt_tokens is {keep}, past the model's context of {limit} tokens"
        )
    template = preparer.template_tokens(requests[0].options)
    too_long = []
    for index, request in enumerate(requests):
        if isinstance(request.prompt, str | Chat):
            # A token is at least a byte, so most texts are known to fit without being counted.
            if len(ascii(request.prompt)) + LONGEST_TEMPLATE + request.output_len <= limit:
                continue
            length = preparer.length(request) or 1
        else:
            length = len(request.prompt) + template
        length = min(length, preparer.kept_tokens(request) or length)
        if length + request.output_len > limit:
            too_long.append((index, length, request.output_len))
    if too_long:
        index, length, output_len = too_long[0]
        raise ConfigError(
            f"{len(too_long)} of {len(requests)} requests do not fit the model's context of {limit} tokens. "
            f"The first is request {index}, with a prompt of {length} and an output of {output_len}. "
            "Shorten them, or set request.truncate_prompt_tokens."
        )


def _shuffled(prompt: Prompt, shuffler: random.Random) -> Prompt:
    def shuffle_words(text: str) -> str:
        words = text.split(" ")
        shuffler.shuffle(words)
        return f"{shuffler.randrange(1000)} {' '.join(words)}"[: len(text)]

    if isinstance(prompt, str):
        return shuffle_words(prompt)
    if isinstance(prompt, Chat):
        return Chat(
            [{**message, "content": shuffle_words(message["content"])} for message in prompt.messages]
        )
    first, *rest = prompt  # the first may be the start token
    shuffler.shuffle(rest)
    return [first, *rest]
