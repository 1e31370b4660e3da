"""What the step loop says of its core while a step is under way."""

import threading

from inferlab.engine.core.step_loop import StepLoop
from inferlab.engine.jobs import Stats


class SlowCore:
    """Its one step admits a waiting job, and lasts until it is let go."""

    def __init__(self):
        self.now, self.is_midway, self.let_go = Stats(waiting=1), threading.Event(), threading.Event()
        self.ended = []

    def busy(self):
        return not self.let_go.is_set()

    def schedule(self):
        self.now = Stats(running=1)

    def run(self, step, aborted):
        self.aborted = aborted
        self.is_midway.set()
        self.let_go.wait()

    def update(self, output):
        self.ended_in_step = list(self.ended)
        return []

    def end(self, job_id):
        self.ended.append(job_id)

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


def test_an_abort_raises_the_flag_at_once_and_reaches_the_core_only_after_the_step():
    core = SlowCore()
    loop = StepLoop(lambda: core)
    core.is_midway.wait()
    loop.release([7], abort=True)
    during = set(core.aborted)
    core.let_go.set()
    loop.close()
    assert (during, core.ended_in_step, core.ended, core.aborted) == ({7}, [], [7], set())
