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
        fields = {"max_tokens": self._reader.context_len - 1} | answer.decoding
        with closing(self._reader.answer_logprobs(answer.prompt, answer.tokens, fields)) as places:
            for ruled, raw in islice(places, answer.start, None):
                yield Distribution(np.maximum(ruled, BANNED), reported=raw)

    def summed_logprob(self, answer: Answer) -> float:
        """From a beam's score, which transformers' rule divides by a power of its length."""
        penalty = self._reader.length_penalty(answer.decoding)
        return float((answer.beam_logprob or 0) * len(answer.tokens) ** penalty)

    def generate(self, prompts: list[str], max_tokens: int, fields: Fields) -> list[Generated]:
        """From texts, to which the engine adds any language. A last token may be forced, so it is cut."""
        fields = fields | {"logprobs": 0, "detokenize": False, "truncate_prompt_tokens": -1}
        with self._in_bfloat16() as llm:
            max_tokens = min(max_tokens, llm.setup.context_len - 1)
            outputs = llm.generate(prompts, max_tokens=max_tokens, **fields)
        generated = []
        for output in outputs:
            tokens = (output.logprobs or [])[: max_tokens - 1]
            logprob = sum(token.logprob or 0 for token in tokens)
            generated.append(Generated(output.prompt_token_ids, [token.id for token in tokens], logprob))
        return generated
