"""How a request's tokens were to be chosen, and which settings a reference cannot follow."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferlab import ConfigError, Request

GREEDY_BELOW = 1e-5
LEAST_LOGPROB = -1e4  # a token below it is banned, or not known
# Settings that change the choice of tokens, each in its own way on each server, and what turns them off.
UNFOLLOWED: dict[str, object] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("mirostat", "dynatemp_range", "top_a", "no_repeat_ngram_size", "echo"), 0),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "typical_p", "tfs_z", "best_of"), 1),
    **dict.fromkeys(("logit_bias", "bad_words", "allowed_token_ids", "logits_processors", "samplers")),
    **dict.fromkeys(("top_n_sigma", "thinking_token_budget", "chat_template", "suffix", "documents")),
    # The load's own options would no longer tell what was sent.
    **dict.fromkeys(("prompt", "messages", "input", "system", "instructions", "sampling_params")),
    **dict.fromkeys(("use_beam_search", "beam_width", "beam_width_array", "num_beams", "do_sample")),
}
STATED = ("temperature", "top_k", "min_p", "repetition_penalty", "repeat_penalty", "samplers")
CONSTRAINTS = (
    *("response_format", "structured_outputs", "grammar", "json_schema", "regex", "ebnf", "output_config"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "text"),
)

Logprobs = NDArray[np.float32]  # of the whole vocabulary at one place


@dataclass(frozen=True)
class Sampling:
    """In vLLM's order: the temperature, and then min-p, top-k and top-p."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @classmethod
    def of(cls, request: Request) -> "Sampling":
        fields = sent_fields(request)
        top_k, temperature = max(int(fields.get("top_k", 0)), 0), float(fields.get("temperature", 1))
        if temperature < GREEDY_BELOW or top_k == 1:
            return cls()
        return cls(temperature, float(fields.get("min_p", 0)), top_k, float(fields.get("top_p", 1)))

    def least_allowed(self, logprobs: Logprobs) -> float:
        """The logprob of the unlikeliest token that may be drawn."""
        least = logprobs.max() + self.temperature * math.log(self.min_p) if self.min_p else LEAST_LOGPROB
        if not self.top_k and self.top_p == 1:
            return float(least)
        left = logprobs[logprobs >= least]
        if 0 < self.top_k < len(left):
            left = np.partition(left, -self.top_k)[-self.top_k :]
        if self.top_p == 1:
            return float(left.min())
        weights = np.exp((left - left.max()) / self.temperature)
        total = float(weights.sum())
        # The lightest together are within what top-p drops, so they need no sorting.
        ranked = np.sort(left[weights >= (1 - self.top_p) * total / len(left)])[::-1]
        mass = np.exp((ranked - ranked[0]) / self.temperature).cumsum(dtype=np.float64)
        return float(ranked[np.searchsorted(mass[:-1], self.top_p * total)])


def sent_fields(request: Request) -> dict[str, Any]:
    fields = request.options.sent_fields() | request.sent_sampling() | request.options.extra_body
    return {name: value for name, value in fields.items() if value is not None}


def constraint_on(request: Request) -> str | None:
    """The field that allows only some answers, if there is one."""
    fields = sent_fields(request)
    if fields.get("tool_choice") not in (None, "auto", "none"):
        return "tool_choice"
    return next((name for name in CONSTRAINTS if fields.get(name) not in (None, {"type": "text"})), None)


def refuse_unfollowed(request: Request) -> None:
    options = request.options
    if request.parts or request.has_images:
        raise ConfigError(
            "metric=fidelity scores answers to text, so it takes no images, embeddings or reranking"
        )
    if options.has_catalog and options.beam_width == 1:
        raise ConfigError("metric=fidelity follows a catalog only in a beam search. Set request.beam_width.")
    for name, value in (request.sent_sampling() | options.extra_body).items():
        if name in STATED and value is None:
            raise ConfigError(
                f"metric=fidelity must know the {name}, and null leaves it to the server. Give "
                f"request.extra_body.{name} a value, or leave it out."
            )
        if name in UNFOLLOWED and value not in (None, off := UNFOLLOWED[name], {}, []):
            remedy = "Leave it out" if off is None else f"Set request.extra_body.{name}={off}"
            raise ConfigError(
                f"metric=fidelity cannot follow {name}, which changes the tokens that are chosen. {remedy}."
            )
