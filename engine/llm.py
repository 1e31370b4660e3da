"""The engine from Python. The server answers through the same object."""

import difflib
import itertools
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal, Self

from inferlab.engine.core.step_loop import StepLoop
from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.jobs import Core, Setup
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from inferlab.engine.requests.catalogs import Catalogs, check_sources
from inferlab.engine.requests.generation import Generation, Parts
from inferlab.engine.requests.metrics import Metrics, Totals
from inferlab.engine.requests.outputs import Output
from inferlab.engine.requests.params import (
    UNSUPPORTED,
    ChatParams,
    CompletionParams,
    Tokens,
    parse,
)
from inferlab.engine.requests.prompts import Prompter
from inferlab.engine.requests.seq2seq import Seq2SeqPrompter
from inferlab.engine.requests.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# Fields that only shape an HTTP answer. They are accepted, so that one request serves both ways in.
_HTTP_ONLY = {"model", "request_id", "return_token_ids", "stream", "stream_options"}


class LLM:
    """A loaded model that answers any number of threads and tasks at once, in shared batches."""

    # Fields that vLLM lacks, or does not obey in a beam search.
    extensions = (
        "truncation_strategy",
        "detokenize",
        "detokenize_candidates",
        "beam_width",
        "beam_width_array",
        "catalog",
        "structured_outputs",
    )

    def __init__(
        self,
        model: str,
        options: EngineOptions | None = None,
        *,
        core: Literal["builtin", "transformers"] = "builtin",
    ) -> None:
        self.model = model
        options = options or EngineOptions()
        check_sources(options.catalogs)
        files = ModelFiles(model)
        loop = StepLoop(lambda: _build_core(core, files, options))
        setup = loop.core.setup
        try:
            tokenizer = Tokenizer(files.folder)
            catalogs = Catalogs(options.catalogs, tokenizer, setup.vocab_size)
            model_parts = tokenizer, setup.context_len, setup.vocab_size
            prompter = (
                Seq2SeqPrompter(files.folder, *model_parts)
                if setup.encoder_decoder
                else Prompter(*model_parts)
            )
        except BaseException:
            loop.close()
            raise
        self.setup: Setup = replace(setup, beam_width=prompter.beam_width)
        # What the server builds its answers from. It is no part of the library's promise.
        self.parts = Parts(prompter, catalogs, loop, Totals(), itertools.count())
        self.catalogs = {name: loaded.items for name, loaded in catalogs.named.items()}  # and their sizes
        for note in self.setup.notes:
            log.warning(note)

    def generate(self, prompt: str | list[str] | list[int] | list[list[int]], **fields: Any) -> list[Output]:
        """The choices of `/v1/completions`: `n` for each prompt, prompt by prompt."""
        outputs = self._prepare(CompletionParams, {"prompt": prompt, **fields}).wait()
        return [lazy.complete() for lazy in outputs]

    def chat(self, messages: list[dict[str, Any]], **fields: Any) -> list[Output]:
        """The choices of `/v1/chat/completions`."""
        outputs = self._prepare(ChatParams, {"messages": messages, **fields}).wait()
        return [lazy.complete() for lazy in outputs]

    async def stream(self, **fields: Any) -> AsyncGenerator[Output]:
        """The deltas of the answer to `prompt=` or `messages=`. Closing the stream aborts the request."""
        generation = self._prepare(ChatParams if "messages" in fields else CompletionParams, fields)
        async with aclosing(generation.steps()) as steps:
            async for outputs in steps:
                for lazy in outputs:
                    yield lazy.complete()

    def tokenize(self, /, **fields: Any) -> list[int]:
        """The ids that `prompt=` (a string) or `messages=` would become."""
        return self.parts.prompter.tokenize(fields)

    def detokenize(self, tokens: list[int]) -> str:
        self.parts.prompter.check_ids(parse(Tokens, {"tokens": tokens}).tokens, "tokens")
        return self.parts.prompter.tokenizer.decode(tokens)

    def reset_prefix_cache(self) -> None:
        self.parts.loop.reset_prefix_cache()

    def metrics(self) -> str:
        """What `/metrics` gives."""
        return Metrics(self.parts.totals, self.parts.loop).text()

    def close(self) -> None:
        """Stop, and free the model's memory. Unfinished requests raise EngineStopped."""
        self.parts.loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, kind: type[CompletionParams | ChatParams], fields: Mapping[str, Any]) -> Generation:
        # A server must ignore what newer clients send, but in a program an unknown name is a slip.
        prompter = self.parts.prompter
        if unknown := fields.keys() - prompter.field_names(kind) - UNSUPPORTED.keys() - _HTTP_ONLY:
            name = min(unknown)
            nearest = difflib.get_close_matches(name, sorted(prompter.field_names(kind)), n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise RequestError(f"{name} is not a field of this request.{hint}", name)
        params = prompter.parse(kind, fields)
        return Generation(params, list(prompter.prompts(params)), self.parts)


def _build_core(name: str, files: ModelFiles, options: EngineOptions) -> Core:
    if name == "builtin":
        from inferlab.engine.core.startup import start

        return start(files, options)
    if name == "transformers":
        from inferlab.engine.baseline.core import TransformersCore

        return TransformersCore(files, options)
    raise SetupError(f"core must be builtin or transformers, not {name!r}")
