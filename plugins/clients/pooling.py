"""The clients of embeddings and reranking: requests that generate no text, and hold several inputs."""

import json
from abc import abstractmethod
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from inferlab import Chat, ConfigError, Finding, Handle, Record, Request, Run, Send, Tokenizer
from inferlab.plugins.clients.http_response import BadAnswer, Response, parse_json
from inferlab.plugins.clients.prompts import as_plain, fit_text
from inferlab.plugins.clients.route import HttpClient

USUAL_LIMITS = (128, 256, 384, 512, 2048, 8192)  # at which encoders cut an input
MOST_CHARS_A_TOKEN = 6  # in ordinary text
QUERY_WORDS = 16
DOCUMENT_FIELDS = ("documents", "passages", "document", "passage")
RESULT_FIELDS = ("embedding", "relevance_score", "score")
OTHER_NUMBER_TYPES = {"embed_dtype", "endianness", "output_dtype"}  # without them, base64 holds float32


@dataclass(frozen=True)
class _PoolingClient(HttpClient):
    path: ClassVar[str]
    item: ClassVar[str]  # what comes back for each input

    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 1
    """How many of the dataset's prompts one request holds. `dataset.num_prompts` then counts prompts, while
    `load.rate` and `load.concurrency` count requests."""

    def combine(self, requests: Sequence[Request]) -> Iterator[Request]:
        for start in range(0, len(requests), self.batch_size):
            parts = requests[start : start + self.batch_size]
            yield replace(parts[0], output_len=0, parts=parts)

    def connect(self, handle: Handle, connections: int) -> AbstractAsyncContextManager[Send]:
        if handle.extensions or handle.url is None:
            raise ConfigError(
                f"client={self.path[1:]} measures other servers, as inferlab's own engine only generates "
                "text. Use engine=vllm or engine=remote."
            )
        return super().connect(handle, connections)

    def url(self, handle: Handle, request: Request) -> str:
        return handle.address(self.path)

    def body(self, handle: Handle, request: Request) -> dict[str, Any]:
        options = request.options
        cutting = {name: getattr(options, name) for name in ("truncate_prompt_tokens", "truncation_side")}
        return {"model": handle.model, **self._inputs(request), **cutting, **options.extra_body}

    def read(self, response: Response, request: Request) -> Record:
        answer = parse_json(response.data)  # SGLang's rerank gives a bare list
        results = answer.get("results") or answer.get("data") if isinstance(answer, dict) else answer
        if not results or not isinstance(results, list):
            raise BadAnswer(f"the answer has no list of {self.item}s")
        if not all(_is_usable(result, request) for result in results):
            raise BadAnswer(f"the answer has a {self.item} that is null, empty or not of finite numbers")
        tokens = _prompt_tokens(answer, request)
        return Record(response.sent_s, response.finished_s, prompt_tokens=tokens, items=len(results))

    def check(self, run: Run) -> Iterator[Finding]:
        records = run.completed
        if wrong := [record for record in records if record.items != _items_asked(record.request)]:
            yield Finding(
                "ignored_setting",
                f"{len(wrong)} of {len(records)} answers did not have as many {self.item}s as were asked "
                f"for: the first has {wrong[0].items} for {_items_asked(wrong[0].request)}",
            )
        if cut := [record for record in records if _was_cut(record)]:
            yield Finding(
                "prompt_drift",
                f"the server cut inputs in {len(cut)} of {len(records)} requests: it counted "
                f"{cut[0].prompt_tokens} tokens for {cut[0].expected_prompt_tokens or 'far more text'}. "
                "Shorten them, or set request.truncate_prompt_tokens",
            )
        elif unchecked := sum(
            r.prompt_tokens is None or r.prompt_tokens != r.expected_prompt_tokens for r in records
        ):
            yield Finding(
                "unverified",
                f"in {unchecked} of {len(records)} requests, inputs may have been cut unseen: the server "
                "gave no count, chose where to cut, or counts in its own way. Is tokenizer= the model's?",
            )

    def row(self, record: Record) -> dict[str, Any]:
        return {"inputs": len(record.request.parts), "items": record.items}

    @abstractmethod
    def _inputs(self, request: Request) -> dict[str, Any]: ...


@dataclass(frozen=True)
class EmbeddingsClient(_PoolingClient):
    """Posts to /v1/embeddings, with `batch_size` prompts in a request."""

    path, item = "/embeddings", "vector"

    prompt_as: Literal["text", "ids"] = "text"
    """How a prompt made of ids is sent: as `text` that encodes to the same length, or as `ids`."""

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        parts = [
            replace(p, prompt=_text(p.prompt)) if isinstance(p.prompt, Chat) else p for p in _parts(request)
        ]
        parts = [as_plain(part, tokenizer, self.prompt_as) for part in parts]
        prompts = [part.prompt for part in parts]
        counts = [_count(tokenizer, _text(p)) if isinstance(p, str | Chat) else len(p) for p in prompts]
        return replace(request, prompt=prompts[0], parts=parts, meant_tokens=_total(counts, request))

    def _inputs(self, request: Request) -> dict[str, Any]:
        prompts: list[Any] = [part.prompt for part in request.parts]
        return {"input": [prompt if isinstance(prompt, str) else list(prompt) for prompt in prompts]}


@dataclass(frozen=True)
class RerankClient(_PoolingClient):
    """Posts to /v1/rerank, with a query and `batch_size` prompts as its documents."""

    path, item = "/rerank", "score"

    def combine(self, requests: Sequence[Request]) -> Iterator[Request]:
        """A row that has its own documents is a request by itself, with its prompt as the query."""
        if not any(map(_own_documents, requests)):
            yield from super().combine(requests)
            return
        for request in requests:
            if not (documents := _own_documents(request)):
                raise ConfigError(
                    f"the row with id {request.id} has no list of texts in `documents`, as others do"
                )
            parts = [replace(request, prompt=document) for document in documents]
            yield replace(request, output_len=0, parts=parts)

    def prepare(self, request: Request, tokenizer: Tokenizer) -> Request:
        """A prompt of ids stands for a pair: the query takes half of it."""
        parts = _parts(request)
        if isinstance(first := request.prompt, str | Chat):
            query = _query_for(request)
            documents = [_text(part.prompt) for part in parts]
        else:
            prompts = [list(part.prompt) for part in parts if not isinstance(part.prompt, str | Chat)]
            half = max(1, min(map(len, prompts)) // 2)
            query = fit_text(
                tokenizer.decode(first[:half]), half, lambda text: len(tokenizer.encode(text)), tokenizer
            )

            def pair_len(document: str) -> int:
                return len(tokenizer.encode(query, pair=document))

            documents = [
                fit_text(tokenizer.decode(ids[half:]), len(ids), pair_len, tokenizer) for ids in prompts
            ]
        counts = [_count(tokenizer, query, document) for document in documents]
        parts = [replace(request, prompt=document) for document in documents]
        return replace(request, prompt=query, parts=parts, meant_tokens=_total(counts, request))

    def _inputs(self, request: Request) -> dict[str, Any]:
        return {"query": request.prompt, "documents": [part.prompt for part in request.parts]}


def _parts(request: Request) -> Sequence[Request]:
    if request.options.choices > 1 or request.has_images:
        raise ConfigError("request.n, request.beam_width and images need a client that generates text")
    return request.parts or [request]


def _items_asked(request: Request) -> int:
    """A reranker scores every document, and may be asked for only the best. Voyage calls that `top_k`."""
    fields = request.options.extra_body
    best = fields.get("top_n") or fields.get("top_k")
    return min(best, len(request.parts)) if isinstance(best, int) and best > 0 else len(request.parts)


def _is_usable(result: Any, request: Request) -> bool:
    """JSON has no NaN, so a model that overflows sends nulls."""
    fields = result if isinstance(result, dict) else {}
    value: Any = next((fields[name] for name in RESULT_FIELDS if fields.get(name) is not None), [])
    if isinstance(value, str) and request.options.extra_body.keys() & OTHER_NUMBER_TYPES:
        return bool(value)
    try:
        numbers = np.frombuffer(b64decode(value), "<f4") if isinstance(value, str) else np.array(value, float)
    except (TypeError, ValueError):
        return False
    return numbers.size > 0 and bool(np.isfinite(numbers).all())


def _prompt_tokens(answer: Any, request: Request) -> int | None:
    if isinstance(answer, dict):
        usage = answer.get("usage") or {}
        return int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0) or None
    # SGLang counts for each document that it returns.
    counts = [(result.get("meta_info") or {}).get("prompt_tokens", 0) for result in answer]
    return sum(counts) if all(counts) and len(counts) == len(request.parts) else None


def _text(prompt: object) -> str:
    return prompt.as_text() if isinstance(prompt, Chat) else str(prompt)


def _field(request: Request, *names: str) -> Any:
    body = request.row.get("body")  # as in a line of a batch file
    fields = {**request.row, **body} if isinstance(body, dict) else request.row
    return next((value for name, value in fields.items() if name.strip().lower() in names and value), None)


def _own_documents(request: Request) -> list[str]:
    given = _field(request, *DOCUMENT_FIELDS) or []
    if isinstance(given, str) and given.startswith("["):  # a list in a table's cell
        with suppress(ValueError):
            given = json.loads(given)
    documents = [
        each.get("text") if isinstance(each, dict) else each
        for each in (given if isinstance(given, list) else [given])
    ]
    if not all(isinstance(document, str) for document in documents):
        raise ConfigError(
            f"the row with id {request.id}: each document must be a text, or have one in `text`"
        )
    return list(map(str, documents))


def _query_for(request: Request) -> str:
    query, text = _field(request, "query"), _text(request.prompt)
    if _own_documents(request):
        return str(query or text)
    if query == text:
        raise ConfigError(
            f"the row with id {request.id} has a query and nothing to rank. Put its documents in a field "
            "`documents`, or name the field with one in dataset.column"
        )
    return str(query or " ".join(text.split()[:QUERY_WORDS]))


def _count(tokenizer: Tokenizer, text: str, pair: str | None = None) -> int | None:
    """Text from a file is no reason to download a tokenizer."""
    return len(tokenizer.encode(text, pair=pair)) if tokenizer.on_disk else None


def _total(counts: list[int | None], request: Request) -> int | None:
    keep = request.options.truncate_prompt_tokens
    if None in counts or keep == -1:
        return None
    return sum(min(count, keep or count) for count in filter(None, counts))


def _was_cut(record: Record) -> bool:
    tokens, parts = record.prompt_tokens, record.request.parts
    if tokens is None or record.request.options.truncate_prompt_tokens == -1:
        return False
    if record.expected_prompt_tokens is not None:
        return tokens < record.expected_prompt_tokens
    lengths = [
        len(_text(p.prompt)) / MOST_CHARS_A_TOKEN if isinstance(p.prompt, str | Chat) else len(p.prompt)
        for p in parts
    ]
    return (
        tokens / len(parts) in USUAL_LIMITS
        and sum(lengths) > tokens
        and not record.request.options.truncate_prompt_tokens
    )
