"""Reads texts that a model did not write, and gives its whole distribution at each place."""

import gc
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from inferlab.engine.backends.threads import torch_threads
from inferlab.engine.baseline.reading import TransformersReader
from inferlab.engine.core.builtin import BuiltinCore
from inferlab.engine.core.search.rules import apply_rules
from inferlab.engine.core.startup import start
from inferlab.engine.jobs import Beams, Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from inferlab.engine.requests.generation_config import Seq2SeqParams
from inferlab.engine.requests.job_building import stop_ids_of
from inferlab.engine.requests.params import CompletionParams
from inferlab.engine.requests.seq2seq import Seq2SeqPrompter, as_seq2seq
from inferlab.engine.requests.tokenizer import Tokenizer

Logprobs = NDArray[np.float32]


class Expected(NamedTuple):
    """What an encoder-decoder expects at one place of an answer."""

    ruled: Logprobs  # after the request's rules, and so perhaps no longer normalized
    raw: Logprobs


class Reader:
    """A model in float32, for one thread. It holds the logits of only a block of tokens at a time."""

    def __init__(self, model: str, device: str, core: Literal["builtin", "transformers"]) -> None:
        self._files = files = ModelFiles(model)
        options = EngineOptions(device, "float32", cuda_graphs=False, prefix_caching=False, max_batch_rows=1)
        self._core: BuiltinCore | TransformersReader = (
            start(files, options) if core == "builtin" else TransformersReader(files, options)
        )
        self.context_len = self._core.setup.context_len

    def logprobs(self, tokens: Sequence[int], first: int) -> Generator[Logprobs]:
        """For each of `tokens[first:]`, the log-probabilities of the whole vocabulary at its place."""
        with closing(self._core.read(Job(0, list(tokens[:-1]), max_tokens=0), first - 1)) as blocks:
            for logits in blocks:
                with torch_threads(1):  # more would spin on the cores that the kernels need next
                    block = logits.log_softmax(dim=-1).cpu().numpy()
                yield from block

    def answer_logprobs(
        self, source: list[int], answer: list[int], fields: Mapping[str, Any]
    ) -> Generator[Expected]:
        """The same for an encoder-decoder's answer to a request with those fields."""
        params, job = self._request(fields)
        forced = [] if params.has_catalog else job.prompt[1:]
        for token_id in forced[: len(answer)]:
            certain = np.full(self._core.setup.vocab_size, -np.inf, np.float32)
            certain[token_id] = 0
            yield Expected(certain, certain)
        if len(answer) <= len(forced):
            return
        history = [*job.prompt[: len(job.prompt) - len(forced)], *answer]
        reading = Job(0, history[:-1], max_tokens=0, source=source)
        with closing(self._core.read(reading, len(job.prompt) - 1)) as blocks:
            for step, logits in enumerate(row for block in blocks for row in block.cpu().split(1)):
                with torch_threads(1), torch.inference_mode():
                    expected = _expected(job, step, history[: len(job.prompt) + step], logits)
                yield expected

    def length_penalty(self, fields: Mapping[str, Any]) -> float:
        """That of an encoder-decoder's search with those fields."""
        return self._request(fields)[0].length_penalty

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._core
        gc.collect()
        torch.cuda.empty_cache()

    @cached_property
    def _prompter(self) -> Seq2SeqPrompter:
        folder = self._files.folder
        return Seq2SeqPrompter(folder, Tokenizer(folder), self.context_len, self._core.setup.vocab_size)

    def _request(self, fields: Mapping[str, Any]) -> tuple[Seq2SeqParams, Job]:
        """The job has the decoder's prompt and the rules."""
        params = self._prompter.parse(CompletionParams, {**fields, "prompt": "a"})
        job = Job(0, [], params.output_limit or 0, stop_ids=stop_ids_of(params, self._prompter))
        return params, as_seq2seq(replace(job, search=Beams()) if params.use_beam_search else job, params)


def _expected(job: Job, step: int, history: list[int], logits: torch.Tensor) -> Expected:
    """As in transformers, a penalty scales a beam's log-probabilities, and a sample's logits."""
    raw = logits.log_softmax(dim=-1)
    if job.rules is None:
        return Expected(raw[0].numpy(), raw[0].numpy())
    ruled, origin = raw.clone(), 0.0 if job.is_search else -logits.logsumexp(dim=-1, keepdim=True)
    apply_rules(job, step, np.array([history], np.int32), ruled, origin)
    if job.rules.renormalize and job.is_search:
        ruled = ruled.log_softmax(dim=-1)
    return Expected(ruled[0].numpy(), raw[0].numpy())
