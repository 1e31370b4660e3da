"""The plugin: its options and metrics, and what it does before a load, after it and at the sweep's end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from inferlab import Audit, ConfigError, Handle, MetricSpec, Progress, Request, Run, Target
from inferlab.engine import RequestError, SetupError
from inferlab.plugins.engines.settings import check_url, read_api_key
from inferlab.plugins.metrics.fidelity.answers import Answer, Kept, keep_answers
from inferlab.plugins.metrics.fidelity.auditing import Auditor, nothing_scored
from inferlab.plugins.metrics.fidelity.encoder_decoders import local_reference
from inferlab.plugins.metrics.fidelity.references import (
    Reference,
    Server,
    attach_reference,
    placed,
)
from inferlab.plugins.metrics.fidelity.sampling import Sampling, refuse_unfollowed
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary, vocabulary_of
from inferlab.plugins.metrics.fidelity.vocabularies import WORDS, check_server, check_vocabulary

in_nats = partial(MetricSpec, unit="nats", better="lower", is_gated=False)
INCIDENTAL = {"incidental": True}  # another value, after scoring has failed, sends no load again
GREEDY = "greedy answers, with request.temperature=0"


@dataclass(frozen=True)
class Fidelity:
    """Whether the answers are still the same model's, by a reference that reads them after the load."""

    headline: ClassVar[tuple[str, ...]] = (
        *("same_model", "top1_agreement", "logit_margin"),
        *("excess_surprisal", "beam_score_error", "kl_divergence"),
    )
    metric_specs: ClassVar[tuple[MetricSpec, ...]] = (
        MetricSpec("same_model", "", "higher", "same model", outcomes=("differs", "same")),
        MetricSpec("top1_agreement", MetricSpec.SHARE, "higher", "top-1 agreement", needs=GREEDY),
        in_nats("logit_margin", needs=GREEDY),
        in_nats("excess_surprisal", better="neither", needs="a request.temperature above 0"),
        in_nats("beam_score_error", unit="nats²", needs="a request.beam_width above 1"),
        in_nats("kl_divergence", title="KL divergence", needs="a request.logprobs of 1 or more"),
        in_nats("bfloat16_margin", better="neither", title="logit margin of the reference in bfloat16"),
        MetricSpec("fidelity_tokens", "tokens", title="tokens that the reference scored"),
    )

    reference: str | None = None
    """A model's hub name or folder, which runs here in float32, or the URL of a server that gives a prompt's
    logprobs. Null takes the experiment's own model."""
    max_tokens: Annotated[int, Field(ge=1)] = 4000
    """The most tokens of answers that are scored in each measurement. They are sampled across the load."""
    multiple: Annotated[FiniteFloat, Field(ge=1)] = 10.0
    """How many times the reference's own logit margin in bfloat16 still counts as the same model."""
    device: str = field(default="auto", metadata=INCIDENTAL)
    """Where a reference model runs: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if the model fits there."""
    api_key_env: str | None = field(default=None, metadata=INCIDENTAL)
    """The environment variable that holds the API key of a reference server. Null sends no key."""

    def __post_init__(self) -> None:
        if self._url:
            check_url(self._url, "metric.fidelity.reference")
            self._api_key()

    def expected_names(self, requests: Sequence[Request]) -> list[str]:
        if not requests:
            return [spec.name for spec in self.metric_specs]
        names = {"same_model", "bfloat16_margin", "fidelity_tokens"}
        for request in requests:
            refuse_unfollowed(request)
            if request.options.beam_width > 1:
                names.add("beam_score_error")
                continue
            names |= (
                {"excess_surprisal"}
                if Sampling.of(request).temperature
                else {"top1_agreement", "logit_margin"}
            )
            names |= {"kl_divergence"} if request.options.logprobs else set()
        return sorted(names)

    def check_target(self, target: Target) -> None:
        handle = target.handle
        if handle and handle.facts.get("weights") == "random":
            raise ConfigError(
                "metric=fidelity has nothing to hold random weights against. Set engine.weights=pretrained."
            )
        if self._url and handle:
            vocabulary = self._vocabulary(target)
            server = Server(self._attach(target.model), vocabulary)
            check_server(vocabulary, server.handle, "the reference server")
            first, *rest = vocabulary.tokenizer.encode(WORDS)
            list(server.read(Answer(0, "", [first], rest, len(rest))))
            check_vocabulary(vocabulary, target)
        elif not self._url and (self.reference or target.model):
            placed(self.reference or target.model, self.device, Path.cwd())
            check_vocabulary(self._vocabulary(target), target)

    def measure(self, run: Run) -> dict[str, float]:
        return {}

    def keep(self, run: Run, target: Target) -> bytes:
        kept = keep_answers(run, target.model, self._vocabulary(target), self.max_tokens)
        return TypeAdapter(Kept).dump_json(kept, exclude_defaults=True)

    @contextmanager
    def auditor(self) -> Iterator[Callable[[bytes, Progress], Audit]]:
        loaded: dict[tuple[str, str], Auditor] = {}

        def audit(content: bytes, progress: Progress) -> Audit:
            if not (kept := _parsed(content)).answers:
                return nothing_scored(kept.left_out)
            model = kept.model if self._url else self.reference or kept.model
            if (key := (model, kept.tokenizer)) not in loaded:
                stack.close()
                loaded.clear()
                vocabulary = vocabulary_of(kept.tokenizer)
                auditor = Auditor(self._open(model, vocabulary), vocabulary, self.device, self.multiple)
                loaded[key] = stack.enter_context(closing(auditor))
            try:
                return loaded[key].audit(kept, progress)
            except (SetupError, RequestError) as error:
                raise ConfigError(f"its reference cannot run: {error}") from None

        with ExitStack() as stack:
            yield audit

    @property
    def _url(self) -> str | None:
        return self.reference if self.reference and "://" in self.reference else None

    def _open(self, model: str, vocabulary: Vocabulary) -> Reference:
        return Server(self._attach(model), vocabulary) if self._url else local_reference(model, self.device)

    def _attach(self, model: str) -> Handle:
        return attach_reference(self._url or "", model, self._api_key())

    def _api_key(self) -> str | None:
        return read_api_key(self.api_key_env, "metric.fidelity.api_key_env")

    def _vocabulary(self, target: Target) -> Vocabulary:
        """A server gives no tokenizer, so its model's name must lead to one, unless the user names one."""
        if not self._url:
            return vocabulary_of(self.reference or target.model)
        if target.tokenizer:
            return vocabulary_of(target.tokenizer)
        handle = self._attach(target.model)
        for name in (handle.facts.get("root"), handle.model):
            with suppress(ConfigError):
                if name and len(vocabulary := vocabulary_of(name)):
                    return vocabulary
        raise ConfigError(
            f"metric=fidelity needs the tokenizer of '{handle.model}', which the reference server has. "
            "Set tokenizer= to its hub name or folder."
        )


def _parsed(content: bytes) -> Kept:
    try:
        return TypeAdapter(Kept).validate_json(content)
    except ValidationError:
        raise ConfigError("the answers that it kept are damaged. Delete that repeat's folder") from None
