"""One call of `generate`, for jobs with the same settings."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from transformers.generation import logits_process
from transformers.modeling_layers import GradientCheckpointingLayer

from inferlab.engine.backends.threads import Cores, set_torch_threads
from inferlab.engine.backends.trie import NO_EOS, Branches, DeviceTries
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

    def generate(self, rows: list[Job], *processors: Callable[..., Any], **settings: Any) -> torch.Tensor:
        """The `processors` see the logits after the jobs' rules."""
        job, device = self.jobs[0], self.model.device
        inputs = _sources(rows) if job.source else _prompts(rows)
        sequences: torch.Tensor = self.model.generate(
            **{name: torch.tensor(values, device=device) for name, values in inputs.items()},
            logits_processor=[*_processors(job, device), *processors],
            decoder_start_token_id=job.prompt[0] if job.source else None,
            max_new_tokens=job.max_tokens,
            pad_token_id=0,
            use_cache=True,
            **settings,
        )
        return sequences


def _prompts(rows: list[Job]) -> dict[str, list[list[int]]]:
    """A prompt is padded with its own first token, which a repetition penalty has already counted."""
    longest = max(len(job.prompt) for job in rows)
    return {
        "input_ids": [job.prompt[:1] * (longest - len(job.prompt)) + job.prompt for job in rows],
        "attention_mask": [[0] * (longest - len(job.prompt)) + [1] * len(job.prompt) for job in rows],
    }


def _sources(rows: list[Job]) -> dict[str, list[list[int]]]:
    longest = max(len(job.source) for job in rows)
    return {
        "input_ids": [job.source + [0] * (longest - len(job.source)) for job in rows],
        "attention_mask": [[1] * len(job.source) + [0] * (longest - len(job.source)) for job in rows],
        "decoder_input_ids": [job.prompt for job in rows],
    }


def _processors(job: Job, device: torch.device) -> Iterator[Callable[..., Any]]:
    """transformers' own for the job's rules, in its order."""
    if (rules := job.rules) is None:
        return
    if rules.repetition_penalty != 1:
        yield logits_process.RepetitionPenaltyLogitsProcessor(float(rules.repetition_penalty))
    if rules.no_repeat_ngram_size:
        yield logits_process.NoRepeatNGramLogitsProcessor(rules.no_repeat_ngram_size)
    if rules.bad_words:
        yield logits_process.NoBadWordsLogitsProcessor(list(map(list, rules.bad_words)))
    if rules.min_tokens and job.stop_ids:
        least = len(job.prompt) + rules.min_tokens
        yield logits_process.MinLengthLogitsProcessor(least, sorted(job.stop_ids), str(device))
    if rules.forced_last_id is not None:
        most = len(job.prompt) + job.max_tokens
        yield logits_process.ForcedEOSTokenLogitsProcessor(most, rules.forced_last_id, str(device))
    if rules.renormalize:
        yield logits_process.LogitNormalization()


def branches_in(catalog: Catalog, tries: DeviceTries, nodes: torch.Tensor, step: int, steps: int) -> Branches:
    """For rows that are all at the same one of a job's steps."""
    steps_left = torch.full_like(nodes, steps - step - 1)
    stop_ids = torch.full_like(nodes, NO_EOS if catalog.eos_id is None else catalog.eos_id)
    return tries[catalog.trie].branches(nodes, steps_left, stop_ids, catalog.trie.at(step).fan_out)
