"""Batching servers for a probe to find out: three by name, any number by seed, and four that no model fits.

    PYTHONPATH=tests python -m support.batching_kinds NAME_OR_SEED [PORT]

serves one in real time, and prints its URL.
"""

import asyncio
import gc
import itertools
import math
import random
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from support.batching import Settings
from support.batching_server import BatchingServer

POWERS_OF_TWO = tuple(2**n for n in range(10))
VLLM_GRAPHS = (1, 2, 4, *range(8, 513, 8))

NAMED = {
    # About what the data sheet of an H100 gives for 8 billion parameters, under vLLM's V1 scheduler.
    "fast": Settings(
        token_budget=8192,
        max_running=256,
        kv_tokens=420_000,
        caches_answers=True,
        schedules_ahead=True,
        step_s=0.0065,
        prompt_token_s=2.7e-5,
        decode_token_s=3.5e-5,
        context_token_s=5e-8,
        attention_s=1.3e-9,
        noise=0.01,
        request_s=0.003,
        tokenize_s=1.5e-6,
        context_len=32768,
    ),
    # A small GPU that the model nearly fills, behind a proxy that shows nothing of it.
    "tight": Settings(
        token_budget=768,
        max_running=20,
        kv_tokens=22_000,
        step_s=0.024,
        prompt_token_s=2.3e-4,
        decode_token_s=3e-4,
        context_token_s=2.4e-7,
        attention_s=8e-9,
        noise=0.01,
        request_s=0.008,
        tokenize_s=3e-6,
        context_len=16384,
        has_metrics=False,
        reports_cached_tokens=False,
        can_reset=False,
    ),
    # Memory bounds a step of up to 32 sequences, and compute a larger one.
    "odd": Settings(
        token_budget=4096,
        max_running=128,
        kv_tokens=150_000,
        caches_answers=True,
        chunked_prefill=False,
        prefill_first=True,
        step_s=0.002,
        weights_s=0.011,
        prompt_token_s=7.5e-5,
        decode_token_s=3e-4,
        context_token_s=8e-8,
        attention_s=3e-9,
        batch_sizes=POWERS_OF_TWO,
        prompt_multiple=64,
        noise=0.05,
        request_s=0.004,
        tokenize_s=2e-6,
        context_len=16384,
    ),
}


def drawn(seed):
    """A plausible server, from a small model on a large GPU to a large one on a small GPU."""
    draw = random.Random(seed)

    def between(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    weights_s, context_len = between(0.003, 0.035), draw.choice([8192, 16384, 32768, 131072])
    token_s = weights_s / between(80, 300)  # so many tokens take as long to compute as the weights to read
    is_roofline, prefill_first = draw.random() < 0.4, draw.random() < 0.4
    return Settings(
        token_budget=draw.choice([512, 1024, 2048, 4096, 8192, 16384]),
        max_running=draw.choice([16, 32, 48, 64, 128, 256]),
        kv_tokens=round(between(max(20_000, 1.2 * context_len), 800_000)),
        prefix_caching=draw.random() < 0.8,
        caches_answers=draw.random() < 0.7,
        chunked_prefill=draw.random() < (0.5 if prefill_first else 0.9),
        prefill_first=prefill_first,
        schedules_ahead=draw.random() < 0.4,
        step_s=between(0.0005, 0.004) + (0 if is_roofline else weights_s),
        weights_s=weights_s if is_roofline else None,
        prompt_token_s=token_s,
        decode_token_s=token_s * between(1, 4),
        context_token_s=weights_s / between(60_000, 500_000),
        attention_s=token_s / between(10_000, 60_000),
        batch_sizes=draw.choice([(), VLLM_GRAPHS, POWERS_OF_TWO]),
        prompt_multiple=draw.choice([1, 1, 16, 128]),
        noise=draw.choice([0, 0.01, 0.03, 0.05]),
        seed=seed,
        request_s=between(0.001, 0.02),
        tokenize_s=between(5e-7, 5e-6),
        context_len=context_len,
        has_metrics=draw.random() < 0.6,
        reports_cached_tokens=draw.random() < 0.6,
        can_reset=draw.random() < 0.6,
    )


class RateLimited(BatchingServer):
    """A token bucket admits the requests. One too many gets 429, or `silently` waits for its turn."""

    def __init__(self, settings, *, rate=4.0, burst=16, silently=False, **options):
        super().__init__(settings, **options)
        self._rate, self._burst, self._silently, self._full_at_s = rate, burst, silently, 0.0

    async def _generate(self, request, body):
        now_s = self.clock.now()
        full_at_s = max(self._full_at_s, now_s) + 1 / self._rate
        wait_s = full_at_s - self._burst / self._rate - now_s
        if wait_s > 0 and not self._silently:
            refusal = {"error": {"message": "Rate limit reached for requests"}}
            return web.json_response(refusal, status=429, headers={"Retry-After": str(math.ceil(wait_s))})
        self._full_at_s = full_at_s
        await asyncio.sleep(wait_s)
        return await super()._generate(request, body)


class Gateway(BatchingServer):
    """One URL before two replicas, which take turns. The second is so many times as slow."""

    def __init__(self, settings, *, slower=2.5, **options):
        super().__init__(replace(settings, has_metrics=False, can_reset=False), **options)
        replicas = BatchingServer(settings), BatchingServer(settings)
        replicas[1]._slowdown = lambda time_s: slower
        self._turns = itertools.cycle(replicas)

    async def _generate(self, request, body):
        replica = next(self._turns)
        replica.clock, replica.tokenizer = self.clock, self.tokenizer
        return await replica._generate(request, body)


class NoisyNeighbour(BatchingServer):
    """Another job shares the GPU in spells of some seconds, for a third of the time."""

    def __init__(self, settings, *, slower=2.0, spell_s=4.0, **options):
        super().__init__(settings, **options)
        self._slower, self._spell_s, self._spells = slower, spell_s, random.Random(settings.seed)
        self._is_shared, self._until_s = True, None

    def _slowdown(self, time_s):
        while self._until_s is None or time_s >= self._until_s:
            self._is_shared = not self._is_shared
            mean_s = self._spell_s * (1 if self._is_shared else 2)
            self._until_s = (self._until_s or time_s) + mean_s * self._spells.uniform(0.25, 1.75)
        return self._slower if self._is_shared else 1


UNFITTABLE = {
    "refusing": (RateLimited, {}),
    "delaying": (RateLimited, {"silently": True}),
    "gateway": (Gateway, {}),
    "neighbour": (NoisyNeighbour, {}),
}


def settings_of(name):
    """A name such as `odd-3` gives that server with another seed for its noise."""
    name, _, noise_seed = name.partition("-")
    settings = NAMED.get(name) or drawn(int(name))
    return replace(settings, seed=int(noise_seed)) if noise_seed else settings


def server_of(name, **options):
    """`name` is one of NAMED or UNFITTABLE, or a seed. The options are BatchingServer's."""
    if name in UNFITTABLE:
        kind, own = UNFITTABLE[name]
        server = kind(NAMED["fast"], **own | options)
    else:
        server = BatchingServer(settings_of(name), **options)
    server.bodies = server.headers = deque(maxlen=0)  # a trace's would fill the memory
    return server


def main(name, port=0):
    with server_of(name, port=int(port)) as server, suppress(KeyboardInterrupt):
        gc.freeze()  # or a full collection would stall a step
        print(server.url, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
