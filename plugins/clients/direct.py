"""Calls the engine's Python API, with no HTTP in between."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from inferlab import Chat, Choice, ConfigError, EngineError, Handle, Record, Request, Send, Tokenizer
from inferlab.engine import EngineStopped, Output, RequestError
from inferlab.plugins.clients.catalogs import inline_catalog
from inferlab.plugins.clients.refusals import kind_of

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
        yield partial(_send, handle.engine)


async def _send(llm: "LLM", request: Request) -> Record:
    fields = _fields(request)
    deltas: dict[int, list[Output]] = defaultdict(list)
    times_s: dict[int, list[float]] = defaultdict(list)
    chunk_ends: dict[int, list[int]] = defaultdict(list)
    lengths: Counter[int] = Counter()
    sent_s = time.perf_counter()
    try:
        async with aclosing(llm.stream(**fields)) as stream:
            async for delta in stream:
                deltas[delta.index].append(delta)
                lengths[delta.index] += len(delta.text)
                if request.options.streamed and delta.token_ids:
                    times_s[delta.index].append(time.perf_counter())
                    chunk_ends[delta.index].append(lengths[delta.index])
    except MemoryError:  # only this request has failed
        raise
    except RequestError as error:
        kind = f"the engine refused {error.param or 'the request'}"
        return Record(
            sent_s, time.perf_counter(), error=f"{kind}: {error}", error_kind=kind + kind_of(str(error))
        )
    except EngineStopped as error:
        raise EngineError(str(error)) from error
    finished_s = time.perf_counter()

    choices = [
        Choice(
            text="".join(delta.text for delta in deltas[index]),
            token_ids=[token_id for delta in deltas[index] for token_id in delta.token_ids],
            chunk_times_s=times_s[index],
            finish_reason=deltas[index][-1].finish_reason,
            score=deltas[index][-1].score,
            item=deltas[index][-1].item,
            chunk_ends=chunk_ends[index],
        ).with_reasoning()
        for index in sorted(deltas)
    ]
    record = Record(
        sent_s,
        finished_s,
        choices,
        prompt_tokens=len(delta.prompt_token_ids),
        cached_tokens=deltas[0][0].cached_tokens,
        output_tokens=sum(len(choice.token_ids) for choice in choices),
    )
    catalog = inline_catalog(request.options)
    return catalog.identify(record, request.options) if catalog else record


def _fields(request: Request) -> dict[str, Any]:
    prompt, fields = request.prompt, {"max_tokens": request.output_len} | request.options.sent_fields()
    fields |= request.sent_sampling()
    if catalog := inline_catalog(request.options):
        fields = {"structured_outputs": {"choice": catalog.items}} | fields
    fields = {name: value for name, value in fields.items() if value is not None}
    if not isinstance(prompt, Chat):
        return {"prompt": prompt if isinstance(prompt, str) else list(prompt)} | fields
    if request.options.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": request.options.logprobs}
    return {"messages": prompt.messages, "tools": list(prompt.tools)} | fields
