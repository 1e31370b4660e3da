"""One call of `generate`, for jobs with the same settings."""

from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from inferlab.engine.backends.threads import Cores, set_torch_threads
from inferlab.engine.backends.trie import NO_END, Branches, DeviceTries
from inferlab.engine.jobs import Job, Update
from inferlab.engine.trie import Catalog


class NothingLeft(Exception):
    """Ends `generate` from inside, once every job has ended or been aborted."""


class Call:
    def __init__(
        self,
        model: Any,
        tries: DeviceTries,
        jobs: list[Job],
        report: Callable[[list[Update]], None],
        paused: Container[object],
    ) -> None:
        self.tries = tries
        self.paused = paused  # requests
        self.model = model
        self.jobs = jobs
        self.report = report
        self.prompt_len = max(len(job.prompt) for job in jobs)
        self.ended: set[tuple[int, int | None]] = set()  # (job id, choice), or None for all choices

    def end(self, job_id: int, choice: int | None) -> None:
        """Any thread may call this."""
        self.ended.add((job_id, choice))

    def run(self, cores: Cores) -> None:
        def between_layers(*_: object) -> None:
            if all((job.id, None) in self.ended for job in self.jobs):
                raise NothingLeft
            set_torch_threads(cores.free())

        with torch.inference_mode(), cores.working(), suppress(NothingLeft), ExitStack() as hooks:
            # Each hook would cost a GPU's host as much as a kernel's launch, and its passes are short.
            for module in self.model.modules() if self.model.device.type == "cpu" else ():
                if isinstance(module, GradientCheckpointingLayer):
                    hooks.enter_context(module.register_forward_pre_hook(between_layers))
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


def branches_in(catalog: Catalog, tries: DeviceTries, nodes: torch.Tensor, step: int, steps: int) -> Branches:
    """For rows that are all at the same one of a job's steps."""
    steps_left = torch.full_like(nodes, steps - step - 1)
    end_ids = torch.full_like(nodes, NO_END if catalog.end_id is None else catalog.end_id)
    return tries[catalog.trie].branches(nodes, steps_left, end_ids, catalog.trie.at(step).fan_out)
