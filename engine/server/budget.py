"""What one request may ask of the server. All of it is checked before the request is admitted."""

import threading
from collections.abc import Iterator
from dataclasses import replace

from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import Job, logprob_bytes
from inferlab.engine.requests.generation import Generation
from inferlab.engine.requests.params import ChatParams, CompletionParams
from inferlab.engine.requests.prompts import TokenizedPrompt
from inferlab.engine.server.replies import Delivery

MAX_WAITING = 10_000  # prompts
MAX_CHOICES = 65_536
MAX_PROMPT_TOKENS = 2**21  # of all prompts, after truncation
MAX_REPEATED = 2**23  # characters, ids and log-probabilities of the prompts in one answer
MAX_HELD_MIB = 256  # of answers that the server holds until it can send them
CHOICE_BYTES, TOKEN_BYTES = 1200, 5


def prompt_count(params: CompletionParams | ChatParams) -> int:
    prompts = len(params.prompt) if isinstance(params, CompletionParams) else 1
    if prompts > MAX_WAITING or prompts * params.n > MAX_CHOICES:
        raise RequestError(
            f"prompt: a request may have {MAX_WAITING:,} prompts and {MAX_CHOICES:,} choices. Split it.",
            "prompt",
        )
    return prompts


def collect(prompts: Iterator[TokenizedPrompt], abandoned: threading.Event) -> list[TokenizedPrompt]:
    """Tokenizing stops at the limit, or when nobody waits for it any more."""
    collected, tokens = [], 0
    for prompt in prompts:
        collected.append(prompt)
        tokens += len(prompt.ids)
        if abandoned.is_set():
            raise RequestError("the client has left")
        if tokens > MAX_PROMPT_TOKENS:
            raise RequestError(
                f"prompt: a request may have {MAX_PROMPT_TOKENS:,} tokens. Split it.", "prompt"
            )
    return collected


def fit(generation: Generation, params: CompletionParams | ChatParams, delivery: Delivery) -> None:
    """Refuse answers that would be too large. A chat that set no `max_tokens` gets as many as fit."""
    _check_repeats(generation, params, delivery)
    jobs, first = generation.jobs, generation.jobs[0]
    room = MAX_HELD_MIB * 2**20 - sum(map(_fixed_bytes, jobs))
    # A stream of samples is paused while its reader lags, so it holds no more however long it is.
    holds_tokens = params.use_beam_search or not delivery.stream
    step_bytes = len(jobs) * first.n * _token_bytes(first) * holds_tokens
    if room >= step_bytes * first.max_tokens:
        return
    most_tokens = max(room, 0) // max(step_bytes, 1)
    if params.output_limit is None and most_tokens >= max(params.min_tokens, 1):
        generation.jobs = [replace(first, max_tokens=most_tokens)]
        return
    needed_mib = MAX_HELD_MIB + (step_bytes * first.max_tokens - room) / 2**20
    advice = f"max_tokens may be {most_tokens:,} here" if most_tokens else "Send fewer prompts"
    raise RequestError(
        f"the answer could take {needed_mib:,.0f} MiB until it is sent, and the limit is {MAX_HELD_MIB}. "
        f"{advice}, or lower n or logprobs"
        + ("." if params.use_beam_search or not most_tokens else ", or stream."),
        "max_tokens" if most_tokens else "prompt",
    )


def _fixed_bytes(job: Job) -> int:
    return job.n * (CHOICE_BYTES + (len(job.prompt) * _token_bytes(job) if job.score_prompt else 0))


def _token_bytes(job: Job) -> int:
    return TOKEN_BYTES + (0 if job.logprobs is None else logprob_bytes(job.logprobs))


def _check_repeats(generation: Generation, params: CompletionParams | ChatParams, delivery: Delivery) -> None:
    """Each choice may repeat its prompt, at no cost to the model: a small request could ask for gigabytes."""
    repeated = generation.prompt_tokens * (delivery.return_token_ids and isinstance(params, CompletionParams))
    if params.echo:
        repeated += sum(len(prompt.source or prompt.ids) for prompt in generation.prompts)
        repeated += generation.prompt_tokens * (
            0 if params.num_top_logprobs is None else params.num_top_logprobs + 1
        )
    if repeated * params.n > MAX_REPEATED:
        raise RequestError(
            f"with echo or return_token_ids, the choices would repeat over {MAX_REPEATED:,} characters, ids "
            "and log-probabilities of the prompt. Lower n or logprobs, or send less.",
            "echo" if params.echo else "return_token_ids",
        )
