"""The two kinds of reference: a model that runs here in float32, and a server that scores prompts."""

import json
import math
import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import inferlab.engine
from inferlab import ConfigError, EngineError, Handle, Launch, TokenLogprobs
from inferlab.engine import EngineOptions, Placement, SetupError, place_in_float32
from inferlab.plugins.clients.http_response import describe_error
from inferlab.plugins.clients.tokens import read_logprobs
from inferlab.plugins.engines import routes
from inferlab.plugins.engines.attaching import attach
from inferlab.plugins.metrics.fidelity.answers import Answer, Fields
from inferlab.plugins.metrics.fidelity.sampling import Logprobs
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

TOP_LOGPROBS = 20  # the most that vLLM gives by default
TIMEOUT_S = 1200
NAME_ONE = (
    "Set metric.fidelity.reference to a model's hub name or folder, or to the URL of a server that has it."
)


class Distribution(NamedTuple):
    """What the reference expects at one place."""

    logprobs: Logprobs  # -inf where they are not known
    floor: float = -math.inf  # above it, all are known
    reported: Logprobs | None = None  # what a server's top logprobs would show, if rules changed `logprobs`


class Generated(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprob: float  # their sum


class Reference(Protocol):
    @property
    def identity(self) -> object:
        """All that its yardstick depends on, in JSON's types."""

    def fits(self, answer: Answer) -> bool: ...

    def read(self, answer: Answer) -> Generator[Distribution]:
        """For each of its tokens from `start` on."""

    def generate(self, prompts: list[Any], max_tokens: int, fields: Fields) -> list[Generated]:
        """In 16 bits, as far as it can. The `fields` ask for greedy answers."""

    def close(self) -> None: ...


@cache  # it takes seconds, and later an engine may hold the memory
def placed(model: str, device: str, working_dir: Path) -> Placement:
    if model.lower().endswith(".gguf"):
        raise ConfigError(f"metric=fidelity cannot run a GGUF file as its reference. {NAME_ONE}")
    if missing := [package for package in ("torch", "transformers") if not find_spec(package)]:
        raise ConfigError(
            f"metric=fidelity needs {' and '.join(missing)} to run its reference. Run `pip install "
            f"{' '.join(missing)}`, or set metric.fidelity.reference to the URL of a server."
        )
    try:
        return place_in_float32(model, device)
    except SetupError as error:
        raise ConfigError(f"metric=fidelity cannot run its reference: {error} {NAME_ONE}") from None


class LocalModel:
    """It is loaded on first use, so that the model in bfloat16 can come and go before that."""

    def __init__(self, model: str, device: str) -> None:
        self._placement, self._stack = placed(model, device, Path.cwd()), ExitStack()

    @property
    def identity(self) -> object:
        folder = Path(self._placement.folder).resolve()
        states = {file.name: file.stat() for file in sorted(folder.iterdir()) if file.is_file()}
        files = {name: (state.st_size, state.st_mtime_ns) for name, state in states.items()}
        return [str(folder), files, self._placement.core, self._placement.device]

    def fits(self, answer: Answer) -> bool:
        return len(answer.prompt) + len(answer.tokens) <= self._reader.context_len

    def read(self, answer: Answer) -> Generator[Distribution]:
        with closing(
            self._reader.logprobs(answer.prompt + answer.tokens, len(answer.prompt) + answer.start)
        ) as rows:
            yield from map(Distribution, rows)

    def generate(self, prompts: list[Any], max_tokens: int, fields: Fields) -> list[Generated]:
        with self._in_bfloat16() as llm:
            max_tokens = min(max_tokens, llm.setup.context_len - max(map(len, prompts)))
            outputs = llm.generate(prompts, max_tokens=max_tokens, logprobs=0, detokenize=False, **fields)
        return [
            Generated(
                each.prompt_token_ids, each.token_ids, sum(one.logprob or 0 for one in each.logprobs or ())
            )
            for each in outputs
        ]

    def close(self) -> None:
        vars(self).pop("_reader", None)
        self._stack.close()

    def _in_bfloat16(self) -> "inferlab.engine.LLM":
        self.close()
        placement = self._placement
        options = EngineOptions(placement.device, "bfloat16", cuda_graphs=False)
        return inferlab.engine.LLM(placement.folder, options, core=placement.core)

    @cached_property
    def _reader(self) -> "inferlab.engine.Reader":
        placement = self._placement
        return self._stack.enter_context(
            inferlab.engine.Reader(placement.folder, placement.device, placement.core)
        )


def attach_reference(url: str, model: str, api_key: str | None) -> Handle:
    """It may serve only one model under any name, or several, among which is the one under test."""
    try:
        with suppress(ConfigError):
            return attach(url, Launch("", Path(os.devnull)), api_key)
        return attach(url, Launch(model, Path(os.devnull)), api_key)
    except (ConfigError, EngineError) as error:
        cause = str(error).replace("engine.api_key_env", "metric.fidelity.api_key_env")
        raise ConfigError(f"metric.fidelity.reference: {cause}") from None


class Server:
    """Any whose /v1/completions takes ids, and gives the prompt's logprobs with `echo`."""

    def __init__(self, handle: Handle, vocabulary: Vocabulary) -> None:
        if handle.encoder_decoder:
            raise ConfigError(
                "metric.fidelity.reference: a server cannot score an encoder-decoder's answers. Name the "
                "model's hub name or folder."
            )
        self.handle, self._vocabulary = handle, vocabulary

    @property
    def identity(self) -> object:
        return [self.handle.url, vars(self.handle.identity)]

    def fits(self, answer: Answer) -> bool:
        """It must generate a token after them."""
        return len(answer.prompt) + len(answer.tokens) < (self.handle.context_len or math.inf)

    def read(self, answer: Answer) -> Generator[Distribution]:
        prompt, tokens, start = answer.prompt, answer.tokens, answer.start
        (echoed,) = self._complete([prompt + tokens], max_tokens=1, echo=True, logprobs=TOP_LOGPROBS)
        places = echoed[len(prompt) : len(prompt) + len(tokens)]
        if len(places) < len(tokens) or not all(place.top for place in places):
            raise ConfigError(
                "metric.fidelity.reference: the server gives no logprobs of a prompt. vLLM, SGLang and "
                "`inferlab serve` do, and llama.cpp does not."
            )
        yield from map(self._distribution, places[start:], tokens[start:])

    def generate(self, prompts: list[Any], max_tokens: int, fields: Fields) -> list[Generated]:
        generated = []
        answers = self._complete(prompts, max_tokens=max_tokens, logprobs=1, **fields)
        for prompt, places in zip(prompts, answers, strict=True):
            ids = [self._vocabulary.id_of(place.token) for place in places]
            known = ids.index(None) if None in ids else len(ids)
            tokens = [id_ or 0 for id_ in ids[:known]]
            generated.append(Generated(prompt, tokens, sum(each.logprob for each in places[:known])))
        return generated

    def close(self) -> None:
        pass

    def _distribution(self, place: TokenLogprobs, token: int) -> Distribution:
        """A token whose name tells no id stands past the vocabulary's end."""
        size, ranked = len(self._vocabulary), sorted(place.top.values(), reverse=True)[:TOP_LOGPROBS]
        logprobs = np.full(size + len(place.top), -np.inf, np.float32)
        for spare, (name, logprob) in enumerate(place.top.items(), size):
            known = token if name == place.token else self._vocabulary.id_of(name)
            logprobs[spare if known is None else known] = logprob
        logprobs[token] = place.logprob
        return Distribution(logprobs, float(np.float32(ranked[-1])))

    def _complete(self, prompts: Sequence[list[int]], **fields: Any) -> list[list[TokenLogprobs]]:
        handle = self.handle
        fields |= {"model": handle.model, "prompt": prompts, "temperature": 0}
        if handle.extensions:
            fields["detokenize"] = False  # it then names tokens by their ids
        elif handle.facts.get("server") == "vllm":
            fields |= {"return_tokens_as_token_ids": True, "repetition_penalty": 1}
        status, body = routes.post(handle, handle.address("/completions"), fields, TIMEOUT_S)
        if status != HTTPStatus.OK:
            said = describe_error(body)[:200].replace(handle.api_key or "\0", "***")
            raise ConfigError(f"metric.fidelity.reference: the server answered with HTTP {status}: {said}")
        try:
            choices = sorted(json.loads(body)["choices"], key=lambda choice: choice.get("index", 0))
            return [list(read_logprobs([choice.get("logprobs") or {}])) for choice in choices]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ConfigError(
                "metric.fidelity.reference: the server's answer is not that of /v1/completions"
            ) from None
