import asyncio
import threading
import time
from contextlib import closing, suppress

from inferlab.load.scripts import BATCH_SIZE, Scripts


def test_closing_ends_the_writing_thread_and_drops_the_batches_that_have_not_begun():
    writers, has_begun = [], threading.Event()

    class SlowSession:
        size = BATCH_SIZE

        def script(self):
            writers.append(threading.current_thread())
            has_begun.set()
            time.sleep(0.2)
            return []

    async def interrupted():
        with closing(Scripts([SlowSession()] * 30)) as scripts:
            writing = asyncio.create_task(scripts.get_ready())
            await asyncio.to_thread(has_begun.wait)
        assert not writers[0].is_alive()
        with suppress(asyncio.CancelledError):
            await writing

    asyncio.run(interrupted())
    assert len(writers) < 30
