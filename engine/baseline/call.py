"""One call of `generate`, for jobs with the same settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from inferlab.engine.jobs import Job, Update


class NothingLeft(Exception):
    """Ends `generate` from inside, once every job has ended or been aborted."""


class Call:
    def __init__(self, model: Any, jobs: list[Job], report: Callable[[list[Update]], None]) -> None:
        self.model = model
        self.jobs = jobs
        self.report = report
        self.prompt_len = max(len(job.prompt) for job in jobs)
        self.ended: set[tuple[int, int | None]] = set()  # (job id, choice), or None for all choices

    def abort(self, job_id: int, choice: int | None) -> None:
        """Any thread may call this."""
        self.ended.add((job_id, choice))

    def run(self) -> None:
        with torch.inference_mode(), suppress(NothingLeft):
            self.search()

    def search(self) -> None:
        raise NotImplementedError

    def generate(self, prompts: list[list[int]], **settings: Any) -> torch.Tensor:
        # A prompt is padded with its own first token, which a repetition penalty has already counted.
        ids = [[prompt[0]] * (self.prompt_len - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (self.prompt_len - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        sequences: torch.Tensor = self.model.generate(
            input_ids=torch.tensor(ids, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
            max_new_tokens=self.jobs[0].max_tokens,
            pad_token_id=0,
            use_cache=True,
            **settings,
        )
        return sequences
