"""One request on its way through the engine: from checked fields to jobs, and from updates to outputs."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue

from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import GREEDY_BELOW, Beams, Job, Sampling, Screen, Update
from inferlab.engine.metrics import Totals
from inferlab.engine.outputs import Output, joined
from inferlab.engine.params import ChatParams, CompletionParams
from inferlab.engine.step_loop import EngineStopped, Listener, StepLoop
from inferlab.engine.text.choice import ChoiceWriter
from inferlab.engine.text.detokenize import StopFinder
from inferlab.engine.text.prompts import Prompt, Prompter

MAX_LOGIT_BIAS = 100.0


@dataclass(frozen=True)
class Parts:
    """What all of an engine's requests share."""

    prompter: Prompter
    loop: StepLoop
    totals: Totals
    job_ids: Iterator[int]


@dataclass
class _Progress:
    """How far one prompt's job has come."""

    job: Job
    prompt: Prompt
    first_index: int
    writers: dict[int, ChoiceWriter]
    finished: int = 0


class Generation:
    """Building it checks the request in full. Nothing runs until `wait` or `steps` is called, once."""

    def __init__(self, params: CompletionParams | ChatParams, parts: Parts) -> None:
        self._params = params
        self._parts = parts
        parts.prompter.check_ids(params.stop_token_ids, "stop_token_ids")
        parts.prompter.check_ids(list(params.logit_bias), "logit_bias")
        self.prompts = parts.prompter.prompts(params)
        self._unfinished: dict[int, _Progress] = {}
        search = self._beams() if params.use_beam_search else self._sampling()
        for number, prompt in enumerate(self.prompts):
            job = self._job(prompt, search)
            parts.loop.core.check(job)
            self._unfinished[job.id] = _Progress(job, prompt, number * params.n, {})
        self.prompt_tokens = sum(len(prompt.ids) for prompt in self.prompts)
        self.cached_tokens = 0
        self.completion_tokens = 0

    def wait(self) -> list[Output]:
        """Block until every choice is whole."""
        mailbox: SimpleQueue[list[Update] | EngineStopped] = SimpleQueue()
        pieces = []
        with self._running(mailbox.put):
            while self._unfinished:
                pieces += self._write(mailbox.get())
        return joined(pieces)

    async def steps(self) -> AsyncGenerator[list[Output]]:
        """Each step's pieces. Closing the generator aborts what is unfinished."""
        mailbox: asyncio.Queue[list[Update] | EngineStopped] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def post(delivery: list[Update] | EngineStopped) -> None:
            with suppress(RuntimeError):  # the caller's event loop has closed
                event_loop.call_soon_threadsafe(mailbox.put_nowait, delivery)

        with self._running(post):
            while self._unfinished:
                if pieces := self._write(await mailbox.get()):
                    yield pieces

    def _job(self, prompt: Prompt, search: Sampling | Beams) -> Job:
        params, prompter = self._params, self._parts.prompter
        end_ids = set(params.stop_token_ids) | (set() if params.ignore_eos else prompter.tokenizer.end_ids)
        alternatives = params.alternatives
        return Job(
            id=next(self._parts.job_ids),
            prompt=prompt.ids,
            max_tokens=self._max_tokens(len(prompt.ids)),
            search=search,
            n=params.n,
            end_ids=frozenset(token_id for token_id in end_ids if 0 <= token_id < prompter.vocab_size),
            logprobs=None if alternatives is None else min(alternatives, prompter.vocab_size),
            score_prompt=isinstance(params, CompletionParams) and params.echo and alternatives is not None,
        )

    def _max_tokens(self, prompt_len: int) -> int:
        params, context_len = self._params, self._parts.prompter.context_len
        max_tokens = params.output_limit
        if max_tokens is None:
            max_tokens = max(
                1, self._parts.loop.core.room(prompt_len, params.n if params.use_beam_search else None)
            )
        if prompt_len + max_tokens > context_len:
            prompt_param = "prompt" if isinstance(params, CompletionParams) else "messages"
            raise RequestError(
                f"{prompt_len} prompt tokens plus max_tokens={max_tokens} exceed the context length, "
                f"{context_len}. Ask for fewer, or set truncate_prompt_tokens=-1 to cut the prompt to fit.",
                prompt_param if prompt_len >= context_len else "max_tokens",
            )
        if params.min_tokens > max_tokens:
            raise RequestError(f"min_tokens must be at most max_tokens, {max_tokens}", "min_tokens")
        return max_tokens

    def _sampling(self) -> Sampling:
        params = self._params
        return Sampling(
            temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
            top_p=params.top_p,
            top_k=params.top_k if 0 < params.top_k < self._parts.prompter.vocab_size else 0,
            min_p=params.min_p,
            seed=params.seed,
            min_tokens=params.min_tokens,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias={
                token_id: max(-MAX_LOGIT_BIAS, min(bias, MAX_LOGIT_BIAS))
                for token_id, bias in params.logit_bias.items()
            },
        )

    def _beams(self) -> Beams:
        params = self._params
        # A screen makes the device wait for the host at every step, so there is one only if needed.
        needs_text = params.stop or params.detokenize_candidates
        return Beams(
            length_penalty=params.length_penalty,
            model_end_ids=self._parts.prompter.tokenizer.end_ids,
            screen=self._screen() if needs_text else None,
        )

    def _screen(self) -> Screen:
        params, tokenizer, totals = self._params, self._parts.prompter.tokenizer, self._parts.totals
        stops = StopFinder(tokenizer.pieces_for(params), params.stop) if params.stop else None

        def screen(beams: list[list[int]], candidates: list[list[int]]) -> list[list[bool]] | None:
            started = time.perf_counter()
            if params.detokenize_candidates:  # wasted on purpose, to be measured
                for row in candidates:
                    for token_id in row:
                        tokenizer.decode([token_id])
            finishing = list(map(stops.finishing, beams, candidates)) if stops else None
            totals.screen_s += time.perf_counter() - started
            return finishing

        return screen

    @contextmanager
    def _running(self, listener: Listener) -> Iterator[None]:
        self._parts.loop.submit([progress.job for progress in self._unfinished.values()], listener)
        try:
            yield
        finally:
            for job_id in self._unfinished:
                self._parts.loop.release(job_id, abort=True)

    def _write(self, delivery: list[Update] | EngineStopped) -> list[Output]:
        if isinstance(delivery, EngineStopped):
            raise delivery
        started = time.perf_counter()
        pieces = [piece for update in delivery if (piece := self._write_update(update))]
        generated = sum(len(piece.token_ids) for piece in pieces)
        self.completion_tokens += generated
        self._parts.totals.generated_tokens += generated
        if self._params.detokenize:
            self._parts.totals.detokenize_s += time.perf_counter() - started
        return pieces

    def _write_update(self, update: Update) -> Output | None:
        """None for tokens past a stop string, which the core makes until it hears of it."""
        progress = self._unfinished.get(update.job_id)
        if progress is None:
            return None
        if not progress.writers:
            self.cached_tokens += update.cached_tokens
            self._parts.totals.cached_tokens += update.cached_tokens
            self._parts.totals.prompt_tokens += len(progress.prompt.ids)
        writer = progress.writers.get(update.choice)
        if writer is None:
            index = progress.first_index + update.choice
            writer = ChoiceWriter(index, progress.prompt, self._params, progress.job.end_ids)
            progress.writers[update.choice] = writer
        if writer.finished:
            return None

        piece = writer.write(update)
        if piece.finish_reason:
            if not update.finish_reason:
                self._parts.loop.abort_choice(update.job_id, update.choice)
            progress.finished += 1
            if progress.finished == update.choices:
                del self._unfinished[update.job_id]
                self._parts.loop.release(update.job_id, abort=False)
        return piece
