"""Reads each server's gauges again and again during a load, at little cost to the server and the client."""

import asyncio
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from inferlab import Handle
from inferlab.plugins.engines import prometheus
from inferlab.plugins.engines.prometheus import KV_CACHE_USE, OUTPUT_TOKENS, PREEMPTIONS, RUNNING, WAITING
from inferlab.plugins.engines.simulated.replica import SimulatedReplica

if TYPE_CHECKING:
    import aiohttp

MOST_READINGS = 300  # of one server. Then every other one is dropped, and the pauses are doubled
TIMEOUT_S = 5
MOST_REFUSALS = 5  # before the first reading. After them, the server is taken to have no gauges
# A server writes its page on the thread that streams the answers, so the pause is this many times as long.
PAUSE_FOR_EACH_SECOND, LONGEST_COST_PAUSE_S = 100, 1.0
SHORTEST_GAP_S = 0.05  # between the readings of all replicas together, which share the client's GIL
# Parsing a whole page would hold the GIL for tens of milliseconds, so only these lines are parsed.
NAMES = "|".join((*RUNNING, *WAITING, *KV_CACHE_USE, *PREEMPTIONS, *OUTPUT_TOKENS))
WANTED = re.compile(rf"\n(?:{prometheus.PROGRAM})?(?:{NAMES})(?:_total)?[{{ ][^\n]*")


@dataclass(frozen=True)
class Reading:
    """One server at one moment. What it does not show is None."""

    time_s: float
    running: float | None
    waiting: float | None
    kv_cache_use: float | None
    preemptions: float | None  # these two since the server started
    output_tokens: float | None


class Scraper:
    """Keeps the readings of one server."""

    def __init__(self, server: Handle, fleet: Handle, every_s: float, seed: int) -> None:
        self.readings: list[Reading] = []
        self.failures = 0
        self._server, self._now = server, fleet.clock.now
        self._pause_s = max(every_s, SHORTEST_GAP_S * len(fleet.servers))
        self._chance = random.Random(seed)

    async def run(self, session: "aiohttp.ClientSession") -> None:
        """Until it is cancelled. A server that hangs is left with one request at a time."""
        costs_s: list[float] = []
        refusals = 0
        while can_be_sampled(self._server) and (self.readings or refusals < MOST_REFUSALS):
            for_cost_s = min(PAUSE_FOR_EACH_SECOND * min(costs_s, default=0), LONGEST_COST_PAUSE_S)
            # At fixed intervals, it could meet a closed loop at the same point of each cycle.
            await asyncio.sleep(max(self._pause_s, for_cost_s) * self._chance.uniform(0.5, 1.5))
            asked_s = self._now()
            try:
                reading = _reading(await self._page(session), self._now())
            except TimeoutError:  # llama.cpp answers only between its steps
                self.failures += 1
                continue
            if reading:
                costs_s = [*costs_s[-9:], reading.time_s - asked_s]
                self._keep(reading)
            else:
                refusals += 1
                self.failures += 1

    @contextmanager
    def following(self, replica: SimulatedReplica) -> Iterator[None]:
        """A simulated server's readings are filled in as its time passes, which takes no timer or page."""
        due_s = self._now()

        def read_until(time_s: float) -> None:
            nonlocal due_s
            while due_s < time_s:
                counted = (replica.scheduler.counters[names[0]] for names in (PREEMPTIONS, OUTPUT_TOKENS))
                self._keep(Reading(due_s, *replica.scheduler.gauges, *counted))
                due_s += self._pause_s * self._chance.uniform(0.5, 1.5)

        replica.before_change = read_until
        yield
        read_until(self._now())

    async def _page(self, session: "aiohttp.ClientSession") -> str:
        import aiohttp

        if self._server.read_counters:
            with suppress(Exception):  # a plugin's own, which may fail in any way
                return self._server.read_counters()
            return ""
        url, headers = f"{self._server.url}{prometheus.ROUTE}", self._server.headers
        with suppress(aiohttp.ClientError):
            async with (
                asyncio.timeout(TIMEOUT_S),
                session.get(url, headers=headers, allow_redirects=False) as got,
            ):
                return (await got.read()).decode(errors="replace") if got.ok else ""
        return ""

    def _keep(self, reading: Reading) -> None:
        if len(self.readings) >= MOST_READINGS:
            self.readings = self.readings[::2]
            self._pause_s = 2 * (reading.time_s - self.readings[0].time_s) / MOST_READINGS
        self.readings.append(reading)


def can_be_sampled(server: Handle) -> bool:
    return server.may_have_gauges and bool(server.url or server.read_counters)


@contextmanager
def scraping(handle: Handle, every_s: float) -> Iterator[Sequence[Scraper]]:
    """A scraper for each server, at work for as long as the block lasts, by the handle's clock."""
    scrapers = [Scraper(server, handle, every_s, seed) for seed, server in enumerate(handle.servers)]
    if handle.simulation:
        with ExitStack() as stack:
            for scraper, server in zip(scrapers, handle.servers, strict=True):
                if server.may_have_gauges:
                    stack.enter_context(scraper.following(server.engine))
            yield scrapers
        return
    background = _Background(handle, scrapers)
    background.start()
    background.has_begun.wait()
    try:
        yield scrapers
    finally:
        background.finish()


class _Background(threading.Thread):
    def __init__(self, handle: Handle, scrapers: list[Scraper]) -> None:
        super().__init__(name="scraping", daemon=True)
        self.has_begun = threading.Event()
        self._clock, self._scrapers = handle.clock, scrapers
        self._cancel: Callable[[], object] | None = None
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            with closing(self._scrape()) as work:
                self._clock.run(work)
        except Exception as error:
            self._error = error
        finally:
            self.has_begun.set()

    def finish(self) -> None:
        if self._cancel is None:  # a simulated engine's clock may run nothing beside the load
            return
        with suppress(RuntimeError):  # its loop is closed if there was nothing to read
            self._cancel()
        self.join(TIMEOUT_S)
        if self._error:
            raise self._error

    async def _scrape(self) -> None:
        import aiohttp

        # Compressing would cost the server more than sending.
        async with aiohttp.ClientSession(skip_auto_headers=["Accept-Encoding"]) as session:
            scraping = asyncio.gather(*(scraper.run(session) for scraper in self._scrapers))
            self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, scraping.cancel)
            self.has_begun.set()
            with suppress(asyncio.CancelledError):
                await scraping


def _reading(text: str, time_s: float) -> Reading | None:
    page = prometheus.parse("".join(WANTED.findall(f"\n{text}")))
    if page is None or page.first(RUNNING + WAITING) is None:
        return None
    return Reading(time_s, *map(page.first, (RUNNING, WAITING, KV_CACHE_USE, PREEMPTIONS, OUTPUT_TOKENS)))
