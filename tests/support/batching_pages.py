"""The batching scheduler's counters, by the names and labels of vLLM 0.36 and of SGLang 0.5."""

VLLM_COUNTERS = (
    *("prompt_tokens", "generation_tokens", "request_success"),
    *("prefix_cache_queries", "prefix_cache_hits", "num_preemptions"),
)
VLLM_DRAFTS = ("spec_decode_num_drafts", "spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens")


def vllm_page(scheduler):
    """It lists every counter from the start, and those of drafts only if it speculates."""
    names = VLLM_COUNTERS + (VLLM_DRAFTS if scheduler.settings.draft_tokens else ())
    figures = {f"{name}_total": scheduler.counters[name] for name in names}
    figures |= _gauges(scheduler, "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return _lines("vllm", figures, 'engine="0"')


def sglang_page(scheduler):
    """Of a model on two GPUs, each of which repeats the scheduler's figures. No counter is listed at 0."""
    counters = scheduler.counters
    totals = {
        "prompt_tokens_total": counters["prompt_tokens"],
        "generation_tokens_total": counters["generation_tokens"],
        "cached_tokens_total": counters["prefix_cache_hits"],
        "num_requests_total": counters["request_success"],
        "spec_verify_calls_total": counters["spec_decode_num_drafts"],
    }
    of_rank = _gauges(scheduler, "num_running_reqs", "num_queue_reqs", "token_usage")
    # It is of the last few steps alone, so it says little of a load.
    of_rank["spec_accept_length"] = 1.0 if counters["spec_decode_num_drafts"] else 0.0
    if counters["num_preemptions"]:
        of_rank["num_retracted_requests_total"] = counters["num_preemptions"]
    ranks = (_lines("sglang", of_rank, f'pp_rank="0",tp_rank="{rank}"') for rank in range(2))
    counted = {name: value for name, value in totals.items() if value}
    return _lines("sglang", counted, 'engine_type="unified"') + "".join(ranks)


PAGES = {"vllm": vllm_page, "sglang": sglang_page}


def _gauges(scheduler, running, waiting, use):
    pool = scheduler.pool
    return {running: len(scheduler.running), waiting: len(scheduler.waiting), use: 1 - pool.free / pool.total}


def _lines(program, figures, labels):
    return "".join(
        f"# TYPE {program}:{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
        f'{program}:{name}{{{labels},model_name="scripted"}} {value}\n'
        for name, value in figures.items()
    )
