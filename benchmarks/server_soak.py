"""Whether the server stays up, and its memory flat, under mixed, malformed and dropped requests.

python benchmarks/server_soak.py [MODEL [REQUESTS]]
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import psutil

from inferlab import Handle, Launch
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.plugins.engines.builtin import Builtin

CONCURRENCY = 256
CACHE_GB = 0.25  # small, so that pages are evicted and requests wait for them
WORDS = ["the", "river", "runs", "past", "a", "café", "and", "seven", "quiet", "hills", "🙂"]
STYLES: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1, "n": 2},
    {"presence_penalty": 0.5, "stop": [" the", "."]},
    {"use_beam_search": True, "n": 4},
    {"detokenize": False, "truncate_prompt_tokens": 8},
]
FAULTS: list[dict[str, Any]] = [
    {"max_tokens": -1},
    {"max_tokens": 10**9},
    {"top_p": 7},
    {"n": "many"},
    {"prompt": [-1], "messages": []},
    {"tools": [{"type": "function"}]},
    {"model": "other"},
]


def mixed_request(rng: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 24)))
    body = {"max_tokens": rng.randint(1, 8), "stream": rng.random() < 0.5, **rng.choice(STYLES)}
    if rng.random() < 0.4:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    prompt = rng.choice([text, rng.choices(range(3, 256), k=rng.randint(1, 32))])
    return "/v1/completions", body | {"prompt": prompt, "logprobs": rng.choice([None, None, 3])}


async def send(session: aiohttp.ClientSession, number: int) -> str:
    """What became of the request: a tenth are malformed and a tenth dropped."""
    rng = random.Random(number)
    route, body = mixed_request(rng)
    if number % 10 == 3:
        data = rng.choice([orjson.dumps(body)[:-1], *(orjson.dumps(body | fault) for fault in FAULTS)])
        async with session.post(route, data=data) as response:
            return f"malformed, status {response.status}"
    if number % 10 == 7:  # left in the queue or, if streamed, at its first token
        body |= {"max_tokens": 500, "ignore_eos": True, "stop": None, "use_beam_search": False}
        try:
            async with asyncio.timeout(None if body["stream"] else rng.random()):
                async with session.post(route, json=body) as response:
                    await response.content.readany()
                    response.close()
                    return "dropped" if response.status == 200 else f"dropped, status {response.status}"
        except TimeoutError:
            return "dropped"
    async with session.post(route, json=body) as response:
        raw = await response.read()
    answers = [event[6:] for event in raw.split(b"\n\n")[:-2]] if body["stream"] else [raw]
    choices = [choice for answer in answers for choice in orjson.loads(answer).get("choices", [])]
    whole = sum(bool(choice["finish_reason"]) for choice in choices) == body.get("n", 1)
    return f"good, status {response.status}, {'answered' if whole else 'NOT ANSWERED'}"


async def soak(handle: Handle, requests: int) -> None:
    outcomes: Counter[str] = Counter()
    numbers, server = iter(range(requests)), psutil.Process(handle.pid)

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            outcome = await send(session, number)
            outcomes[outcome] += 1
            if outcomes.total() % (requests // 8) == 0:
                print(f"after {outcomes.total():,}: {server.memory_info().rss / 1e6:,.0f} MB")

    connector, started = aiohttp.TCPConnector(limit=0), time.perf_counter()
    async with aiohttp.ClientSession(
        handle.url, connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        await asyncio.gather(*(client(session) for _ in range(CONCURRENCY)))
        print(f"{time.perf_counter() - started:.0f} s")
        for outcome, count in sorted(outcomes.items()):
            print(f"{count:6,} {outcome}")
        await asyncio.sleep(1)  # for the last aborts
        async with session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
    print(*(line for line in lines if line.startswith(("inferlab:num_", "inferlab:cache_pages"))), sep="\n")


def main(model: str = SMALL_MODEL, requests: str = "2000") -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "engine.log")
        with Builtin(cache_gb=CACHE_GB).start(Launch(model, log)) as handle:
            asyncio.run(soak(handle, int(requests)))
        print(f"tracebacks in the server's log: {log.read_text().count('Traceback')}")


if __name__ == "__main__":
    main(*sys.argv[1:])
