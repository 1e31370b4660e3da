"""Turns a request's checked fields and its prompts into the core's jobs."""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256

from inferlab.engine.errors import RequestError
from inferlab.engine.jobs import GREEDY_BELOW, Beams, Core, Job, Sampling, StopChecker
from inferlab.engine.requests.generation_config import Seq2SeqParams
from inferlab.engine.requests.params import ChatParams, CompletionParams, Params
from inferlab.engine.requests.prompts import Prompter, TokenizedPrompt
from inferlab.engine.requests.seq2seq import as_seq2seq
from inferlab.engine.trie import Catalog

MAX_LOGIT_BIAS = 100.0


def build_jobs(
    params: CompletionParams | ChatParams,
    prompts: list[TokenizedPrompt],
    prompter: Prompter,
    core: Core,
    ids: Iterator[int],
    stop_checker: StopChecker | None,
    catalog: Catalog | None,
) -> list[Job]:
    """A job for each prompt, which the core has agreed to. They share all else, which may be large."""
    prompter.check_ids(params.stop_token_ids, "stop_token_ids")
    prompter.check_ids(list(params.logit_bias), "logit_bias")
    eos_ids, num_top_logprobs = prompter.eos_ids, params.num_top_logprobs
    beams = Beams(params.length_penalty, eos_ids, stop_checker, params.widths)
    common = Job(
        id=0,
        prompt=[],
        max_tokens=0,
        search=beams if params.use_beam_search else _sampling(params, prompter.vocab_size),
        n=params.n,
        stop_ids=stop_ids_of(params, prompter),
        logprobs=None if num_top_logprobs is None else min(num_top_logprobs, prompter.vocab_size),
        score_prompt=isinstance(params, CompletionParams) and params.echo and num_top_logprobs is not None,
        catalog=catalog,
        # As a digest, no salt can spell the start of another prompt's page.
        cache_salt=sha256(params.cache_salt.encode()).digest() if params.cache_salt else b"",
    )
    if isinstance(params, Seq2SeqParams):
        common = as_seq2seq(replace(common, max_tokens=_max_tokens(params, 1, core, catalog)), params)
        jobs = [replace(common, id=next(ids), source=prompt.ids) for prompt in prompts]
    else:
        jobs = [
            replace(
                common,
                id=next(ids),
                prompt=one.ids,
                max_tokens=_max_tokens(params, len(one.ids), core, catalog),
            )
            for one in prompts
        ]
    for job in jobs:
        core.check(job)
    return jobs


def stop_ids_of(params: Params, prompter: Prompter) -> frozenset[int]:
    stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else prompter.eos_ids)}
    return frozenset(token_id for token_id in stop_ids if 0 <= token_id < prompter.vocab_size)


def _max_tokens(params: Params, prompt_len: int, core: Core, catalog: Catalog | None) -> int:
    max_tokens, context_len = params.output_limit, core.setup.context_len
    if catalog is not None:
        max_tokens = _steps_in(catalog, params)
    elif max_tokens is None:
        width = max(params.widths, default=params.n) if params.use_beam_search else None
        max_tokens = max(1, core.room(prompt_len, width))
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


def _steps_in(catalog: Catalog, params: Params) -> int:
    """Enough for the longest item, unless the request sets a lower limit."""
    is_set = params.model_fields_set & {"max_tokens", "max_completion_tokens"}
    if not is_set or params.output_limit is None:
        return catalog.longest
    if params.output_limit < catalog.shortest:
        end = "" if catalog.eos_id is None else ", with the EOS token that ignore_eos would leave out"
        raise RequestError(
            f"max_tokens is {params.output_limit}, and the catalog's shortest item takes "
            f"{catalog.shortest} tokens{end}",
            "max_tokens",
        )
    return min(params.output_limit, catalog.longest)


def _sampling(params: Params, vocab_size: int) -> Sampling:
    return Sampling(
        temperature=params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
        top_p=params.top_p,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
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
