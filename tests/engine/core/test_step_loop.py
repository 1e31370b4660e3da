"""What the step loop says of its core while a step is under way."""

import threading

from inferlab.engine.core.step_loop import StepLoop
from inferlab.engine.jobs import Stats


class SlowCore:
    """Its one step admits a waiting job, and lasts until it is let go."""

    def __init__(self):
        self.now, self.is_midway, self.let_go = Stats(waiting=1), threading.Event(), threading.Event()

    def busy(self):
        return not self.let_go.is_set()

    def step(self, meanwhile):
        self.now = Stats(running=1)
        meanwhile()
        self.is_midway.set()
        self.let_go.wait()
        return []

    def stats(self):
        return self.now


def test_a_prompt_counts_as_running_during_its_first_step():
    core = SlowCore()
    loop = StepLoop(lambda: core)
    core.is_midway.wait()
    during = loop.stats
    core.let_go.set()
    loop.close()
    assert (during.running, during.waiting) == (1, 0)
