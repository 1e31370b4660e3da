"""What one extreme request does to the server and to a steady stream beside it. For Linux.

python benchmarks/extreme_requests.py [CASE ...]

Each case gets a server of its own, whose memory is capped. It is watched for a while and hung up on. Then
it is sent again, and the server gets SIGTERM.
"""

import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from transformers import AutoTokenizer

from inferlab import Launch
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.engine.models.files import ModelFiles
from inferlab.plugins.engines.builtin import Builtin

WATCH_S, BEFORE_SIGTERM_S = 25, 4
CAP_MB = 1000  # beyond what the idle server has mapped
VOCAB = 49_152
EXTRA_TOKEN = "<not-in-the-model>"
WIDE = {"prompt": "Once upon a time", "n": 1024, "max_tokens": 30, "ignore_eos": True}
WIDE_BEAMS = WIDE | {"use_beam_search": True}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
PLACE_FOR_TOOLS = "{{ tools or '' }}{% for message in messages %}{{ message.tool_calls }}{% endfor %}"
AGENT = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]


def ids(count: int) -> list[int]:
    return random.choices(range(100, 1000), k=count)


CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "long_prompts": lambda: {"prompt": [ids(8000) for _ in range(64)], "n": 1024, "max_tokens": 1},
    "twice": lambda: WIDE | {"prompt": [[5]] * 32, "max_tokens": 500},
    "unknown_token": lambda: {"prompt": f"a {EXTRA_TOKEN}"},
    "unread_stream": lambda: WIDE | {"n": 32, "logprobs": 100, "max_tokens": 8000, "stream": True},
    "empty_lists": lambda: {"prompt": "a", "ignored": [[]] * 11_000_000},
    "many_ids": lambda: {"prompt": [5] * 16_000_000, "truncate_prompt_tokens": 8},
    "largest_json": lambda: {
        "prompt": ids(1_790_000),
        "truncate_prompt_tokens": 8,
        "lists": [[]] * 149_000,
        "keys": dict.fromkeys(map(str, range(149_000)), "ab"),
    },
    "much_text": lambda: {"prompt": ["Éh, 🙂 " * 150] * 10_000, "truncate_prompt_tokens": 8},
    "stop_strings": lambda: WIDE_BEAMS | {"stop": [f" {n} " + "the " * n for n in range(64)]},
    "candidates": lambda: WIDE_BEAMS | {"detokenize_candidates": True},
    "beam_logprobs": lambda: WIDE_BEAMS | {"logprobs": 100, "max_tokens": 5},
    "logit_bias": lambda: WIDE | {"logit_bias": dict.fromkeys(map(str, range(VOCAB)), 0.5)},
    "penalties": lambda: (
        WIDE | {"repetition_penalty": 1.2, "presence_penalty": 1, "top_p": 0.9, "logprobs": 100}
    ),
    "scoring": lambda: {
        "prompt": [ids(1000) for _ in range(64)],
        "echo": True,
        "max_tokens": 0,
        "logprobs": 100,
    },
    "agent": lambda: {"messages": AGENT, "tools": [CALL], "n": 2, "best_of": 2, "max_tokens": 8},
    "out_of_memory": lambda: WIDE,  # under a cap that no step of 1,024 rows fits
}


@dataclass
class Watch:
    """What the server's other clients see."""

    session: aiohttp.ClientSession
    server: psutil.Process
    peak_bytes: int = 0
    health_s: float = 0.0
    gaps_s: list[float] = field(default_factory=list)

    async def health(self) -> None:
        while True:
            started = time.perf_counter()
            async with self.session.get("/health") as response:
                response.raise_for_status()
            self.health_s = max(self.health_s, time.perf_counter() - started)
            self.peak_bytes = max(self.peak_bytes, self.server.memory_info().rss)
            await asyncio.sleep(0.05)

    async def stream(self) -> None:
        """One short request after another, so that each must also be admitted beside the extreme one."""
        body = {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True, "stream": True}
        last = time.perf_counter()
        while True:
            async with self.session.post("/v1/completions", json=body) as response:
                async for line in response.content:
                    if b'"choices"' in line:
                        self.gaps_s.append(time.perf_counter() - last)
                        last = time.perf_counter()

    async def gauge(self, name: str) -> float:
        async with self.session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"inferlab:{name} "))


async def send(session: aiohttp.ClientSession, body: bytes, *, read: bool) -> int:
    route = "/v1/chat/completions" if body.startswith(b'{"messages"') else "/v1/completions"
    async with session.post(route, data=aiohttp.BytesPayload(body)) as response:
        while read and await response.content.readany():
            pass
        await asyncio.sleep(0 if read else 3600)
        return response.status


async def measure(case: str, url: str, server: psutil.Process) -> str:
    body = json.dumps(CASES[case](), separators=(",", ":"), ensure_ascii=False).encode()
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:

        def start() -> asyncio.Task[int]:
            return asyncio.create_task(send(session, body, read=case != "unread_stream"))

        watch = Watch(session, server)
        others = [asyncio.create_task(watch.health()), asyncio.create_task(watch.stream())]
        await asyncio.sleep(2)
        idle, cap_mb = server.memory_info(), 30 if case == "out_of_memory" else CAP_MB
        server.rlimit(resource.RLIMIT_AS, (idle.vms + cap_mb * 10**6, resource.RLIM_INFINITY))
        watch.gaps_s, watch.health_s = [], 0.0
        first = start() if case == "twice" else None
        request = start()
        await asyncio.wait([request], timeout=WATCH_S * (4 if case == "unread_stream" else 1))
        outcome = str(request.result()) if request.done() else "runs"

        # Beside the steady stream's one request, only those of `first` may be left.
        request.cancel()
        hung_up = time.perf_counter()
        if first:
            while await watch.gauge("num_requests_waiting") > 33:
                await asyncio.sleep(0.01)
            first.cancel()
        while await watch.gauge("num_requests_running") + await watch.gauge("num_requests_waiting") > 1:
            await asyncio.sleep(0.01)
        tokens = len(watch.gaps_s)
        while len(watch.gaps_s) < tokens + 2:  # the cores are free too
            await asyncio.sleep(0.01)
        freed_s = time.perf_counter() - hung_up
        assert not any(task.done() for task in others), "another client has failed"
        seen = f"{(watch.peak_bytes - idle.rss) / 1e6:9.0f}{watch.health_s:10.2f}{max(watch.gaps_s):8.2f}"

        others.append(start())
        await asyncio.sleep(BEFORE_SIGTERM_S)
        server.terminate()
        told = time.perf_counter()
        while server.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.01)
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
    return f"{case:15}{outcome:>7}{seen}{freed_s:9.2f}{time.perf_counter() - told:11.2f}"


def model_with_an_extra_token(folder: Path) -> str:
    source = ModelFiles(SMALL_MODEL).with_weights()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(source / name)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens([EXTRA_TOKEN])
    tokenizer.chat_template = PLACE_FOR_TOOLS + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


def main(cases: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(model_with_an_extra_token(Path(folder)), Path(folder, "engine.log"))
        print("case            status grew, MB health, s  gap, s freed, s SIGTERM, s")
        for case in cases or CASES:
            with Builtin(device="cpu", dtype="float32").start(launch) as handle:
                print(asyncio.run(measure(case, handle.url, psutil.Process(handle.pid))), flush=True)
                if "Traceback" in (log := launch.log_path.read_text()):
                    print(log)
            launch.log_path.unlink()


if __name__ == "__main__":
    main(sys.argv[1:])
