"""An encoder-decoder as the reference. It reads an answer under the rules that its checkpoint gave it."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from inferlab.plugins.metrics.fidelity.answers import Answer, Fields
from inferlab.plugins.metrics.fidelity.references import Distribution, Generated, LocalModel, placed

BANNED = -100.0  # in place of a logprob of -inf, so that a token which breaks a rule has a finite margin


def local_reference(model: str, device: str) -> LocalModel:
    kind = LocalEncoderDecoder if placed(model, device, Path.cwd()).encoder_decoder else LocalModel
    return kind(model, device)


class LocalEncoderDecoder(LocalModel):
    def fits(self, answer: Answer) -> bool:
        return max(len(answer.prompt), len(answer.tokens) + 1) <= self._reader.context_len

    def read(self, answer: Answer) -> Generator[Distribution]:
        fields = answer.decoding or {"max_tokens": self._reader.context_len - 1}
        with closing(self._reader.answer_logprobs(answer.prompt, answer.tokens, fields)) as places:
            for ruled, raw in islice(places, answer.start, None):
                yield Distribution(np.maximum(ruled, BANNED), reported=raw)

    def summed_logprob(self, answer: Answer) -> float:
        """From a beam's score, which transformers' rule divides by a power of its length."""
        penalty = self._reader.length_penalty(answer.decoding)
        return float((answer.beam_logprob or 0) * len(answer.tokens) ** penalty)

    def generate(self, prompts: list[list[int]], max_tokens: int, fields: Fields) -> Generated:
        """Without the last token that the limit allows, which may have been forced."""
        with self._in_bfloat16() as llm:
            max_tokens = min(max_tokens, llm.setup.context_len - 1)
            outputs = llm.generate(prompts, max_tokens=max_tokens, logprobs=0, detokenize=False, **fields)
        answers = [(output.logprobs or [])[: max_tokens - 1] for output in outputs]
        return [([token.id for token in own], sum(token.logprob or 0 for token in own)) for own in answers]
