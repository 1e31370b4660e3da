"""Times a step on the device that runs it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class StepClock:
    """Starts when made. On a GPU its marks are CUDA events, which pass when the device reaches them."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        """Stop the clock if it runs, and start it otherwise."""
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the device, and leave the host's work inside out of the count."""
        self.mark()
        self.wait()
        yield
        self.mark()

    def wait(self) -> None:
        if self._on_gpu:
            self._events[-1].synchronize()

    def seconds(self) -> float:
        spans = zip(self._events[::2], self._events[1::2], strict=True)
        on_gpu: float = sum(start.elapsed_time(end) for start, end in spans) / 1000
        return on_gpu + sum(self._times[1::2]) - sum(self._times[::2])
