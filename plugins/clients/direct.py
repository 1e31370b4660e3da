"""Calls the engine's Python API, with no HTTP in between."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, compress
from typing import TYPE_CHECKING, ClassVar

from inferlab import Choice, ConfigError, EngineError, Handle, Record, Request, Send, Tokenizer, TokenLogprobs
from inferlab.engine import EngineStopped, Output, RequestError
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.openai import explicit_width, generation_fields
from inferlab.plugins.clients.refusals import kind_of
from inferlab.plugins.clients.route import without_nulls

if TYPE_CHECKING:
    from inferlab.engine import LLM


@dataclass(frozen=True)
class Direct:
    """The offline path: inferlab's engine, called in this process."""

    in_process: ClassVar[bool] = True

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        inline_catalog(request.options)
        return request

    @asynccontextmanager
    async def connect(self, handle: Handle, connections: int) -> AsyncIterator[Send]:
        if handle.engine is None:
            raise ConfigError("client=direct needs an engine in this process: engine=builtin or transformers")
        yield partial(_send, handle.engine, handle.clock.now)


async def _send(llm: "LLM", now: Callable[[], float], request: Request) -> Record:
    catalog = inline_catalog(request.options)
    items = {"choice": catalog.items} if catalog else None
    own_fields = {"max_tokens": request.output_len, "structured_outputs": items}
    width = explicit_width(llm.extensions, request.options)
    fields = without_nulls(own_fields | width | generation_fields(request, ids_as=list))
    deltas: dict[int, list[Output]] = defaultdict(list)
    times_s: dict[int, list[float]] = defaultdict(list)
    sent_s = now()
    try:
        async with aclosing(llm.stream(**fields)) as stream:
            async for delta in stream:
                deltas[delta.index].append(delta)
                times_s[delta.index].append(now())
    except MemoryError:  # only this request has failed
        raise
    except RequestError as error:
        kind = f"the engine refused {error.param or 'the request'}"
        return Record(sent_s, now(), error=f"{kind}: {error}", error_kind=kind + kind_of(str(error)))
    except EngineStopped as error:
        raise EngineError(str(error)) from error
    finished_s = now()

    choices = [_choice(deltas[index], times_s[index], request) for index in sorted(deltas)]
    prompt_tokens, output_tokens = len(delta.prompt_token_ids), sum(len(c.token_ids) for c in choices)
    record = Record(sent_s, finished_s, choices, prompt_tokens, deltas[0][0].cached_tokens, output_tokens)
    if request.keeps_tokens:
        record = replace(record, prompt_token_ids=delta.prompt_token_ids)
    return catalog.identify(record, request.options) if catalog else record


def _choice(deltas: list[Output], times_s: list[float], request: Request) -> Choice:
    is_timed = [request.options.streamed and bool(delta.token_ids) for delta in deltas]
    scored = [token for delta in deltas for token in delta.logprobs or ()] if request.keeps_tokens else []
    return Choice(
        text="".join(delta.text for delta in deltas),
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        chunk_times_s=list(compress(times_s, is_timed)),
        finish_reason=deltas[-1].finish_reason,
        score=deltas[-1].score,
        item=deltas[-1].item,
        logprobs=[
            TokenLogprobs(token.id, token.logprob or 0, {each.id: each.logprob or 0 for each in token.top})
            for token in scored
        ],
        chunk_ends=list(compress(accumulate(len(delta.text) for delta in deltas), is_timed)),
    )
