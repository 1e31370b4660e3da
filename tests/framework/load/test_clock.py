"""An engine may bring its own clock, and then nothing has to be patched."""

import asyncio
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

import pytest

from inferlab import ConfigError, Handle, Record
from inferlab.contracts.clock import Clock
from support.measuring import Ids, alarms, run
from support.virtual_time import JumpingSelector


class Simulated:
    def start(self, launch):
        selector = JumpingSelector()

        def new_loop():
            loop = asyncio.SelectorEventLoop(selector)
            loop.time = lambda: selector.now_s
            return loop

        def run_load(load):
            with asyncio.Runner(loop_factory=new_loop) as runner:
                return runner.run(load)

        return nullcontext(Handle("simulated", cache="none", clock=Clock(lambda: selector.now_s, run_load)))


@dataclass(frozen=True)
class TakesTenSeconds:
    @asynccontextmanager
    async def connect(self, handle, connections):
        async def send(request):
            sent_s = handle.clock.now()
            await asyncio.sleep(10)
            return Record(sent_s, handle.clock.now(), prompt_tokens=8, output_tokens=0)

        yield send


def test_a_load_goes_by_the_clock_of_its_engine():
    dataset, request = Ids(times_s=(0, 20, 60)), {"stream": False}
    measured = run(None, dataset, TakesTenSeconds(), engine=Simulated(), request=request)
    assert [record.sent_s for record in measured.records] == pytest.approx([0, 20, 60], abs=1e-6)
    assert [record.finished_s for record in measured.records] == pytest.approx([10, 30, 70])
    assert "client_lag" not in alarms(measured)


def test_such_a_clock_is_not_shared_by_several_workers():
    with pytest.raises(ConfigError, match=r"load\.workers must be 1"):
        run(None, Ids(4), TakesTenSeconds(), engine=Simulated(), workers=2)
