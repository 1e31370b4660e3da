"""An event loop whose clock jumps to the next timer, so that times are exact however busy the machine is.

The server and the load generator both run on it, and still talk over real sockets.
"""

import asyncio
import selectors

from inferlab.contracts.clock import Clock

LONGEST_JUMP_S = 0.011  # a load wakes this often; between loads, the clock stands still
TICK_S = 1e-11  # or a wait too short for a float would never end


class JumpingSelector(selectors.DefaultSelector):
    now_s = 1000.0

    def select(self, timeout=None):
        if timeout is None or timeout > LONGEST_JUMP_S:
            return super().select(None)
        # Loopback delivers as it sends, so what is not here yet is not on its way.
        if not (ready := super().select(0)):
            self.now_s += timeout + TICK_S
        return ready


def virtual_clock():
    """A loop, which the caller runs in a thread, and the clock that sends loads from it."""
    selector = JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now_s
    return loop, Clock(loop.time, lambda load: asyncio.run_coroutine_threadsafe(load, loop).result())
