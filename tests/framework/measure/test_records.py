"""What a metric sees of the record that a client gave."""

import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
import pytest

from inferlab import Choice, Record, Request
from support.measuring import Ids, run
from support.scripted_server import PAGE, ScriptedServer


@dataclass(frozen=True)
class Scripted:
    """Refuses the first try. Then it answers in three chunks, a second apart by `time.perf_counter()`."""

    text: str
    fields: dict

    @asynccontextmanager
    async def connect(self, handle, connections):
        refusals = [0.01]

        async def send(request):
            now = time.perf_counter()
            if refusals:
                return Record(now, now, error="busy", retry_after_s=refusals.pop())
            choice = Choice(self.text, chunk_times_s=[now + 1, now + 2, now + 3], **self.fields)
            return Record(now, now + 3, [choice], prompt_tokens=8, output_tokens=3)

        yield send


def record_of(text, **fields):
    with ScriptedServer() as server:
        [record] = run(server, Ids(), Scripted(text, fields), retries=1).records
    return record


def test_times_count_from_the_start_of_the_load_and_the_first_try():
    record = record_of("a b c")
    last_try_s = record.finished_s - 3
    assert 0 <= record.scheduled_s <= record.sent_s < last_try_s < 60
    assert record.choices[0].chunk_times_s == pytest.approx([last_try_s + step for step in (1, 2, 3)])
    assert (record.retries, record.error, record.output_len, record.expected_prompt_tokens) == (1, None, 3, 8)


@pytest.mark.parametrize(
    ("text", "fields", "chunks"),
    [
        ("<think>a</think>b", {"chunk_ends": [8, 16, 17]}, 2),
        ("<think>a b", {}, 3),
        ("b c", {"reasoning": "a", "reasoning_chunks": 1}, 1),
        ("b c", {"reasoning_chunks": 1}, 1),
    ],
)
def test_reasoning_is_found_for_any_client_or_its_own_count_stands(text, fields, chunks):
    assert record_of(text, **fields).choices[0].reasoning_chunks == chunks


@dataclass(frozen=True)
class Given:
    prompts: list

    def requests(self, context):
        return [Request(prompt, 1) for prompt in self.prompts]


@pytest.mark.parametrize("seed", range(3))
def test_the_ideal_cache_holds_what_a_cache_without_bounds_does(seed):
    """Each prompt begins with a part of an earlier one, of any length. The server's cache is a plain set."""
    draw, prompts = np.random.default_rng(seed), [[1]]
    for _ in range(24):
        earlier = prompts[draw.integers(max(0, len(prompts) - 2), len(prompts))]
        kept = draw.integers(len(earlier) * 3 // 4 + 1, len(earlier) + 1)
        prompts.append(earlier[:kept] + draw.integers(2, 10**6, draw.integers(1, 10) * PAGE).tolist() + [1])
    with ScriptedServer(caching=True, virtual_time=True) as server:
        records = run(server, Given(prompts), concurrency=1).records
    cached = [min(record.cached_tokens, record.prompt_tokens - 1) for record in records]
    assert [record.ideal_cached_tokens for record in records] == cached
    assert max(cached) > 16 * PAGE
