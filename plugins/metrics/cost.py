"""What the load cost."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field, FiniteFloat

from inferlab import ConfigError, MetricSpec, Run

Price = Annotated[FiniteFloat, Field(ge=0)]


@dataclass(frozen=True)
class Cost:
    """Dollars for requests and for tokens, from the price of the machine or of an API's tokens."""

    headline: ClassVar[tuple[str, ...]] = ("usd_per_million_output_tokens", "usd_per_1k_requests")

    usd_per_hour: Price | None = None
    """The price of one replica for an hour, in USD. Set either this or the prices of tokens."""
    usd_per_million_input: Price | None = None
    """The price of a million input tokens, in USD. It goes with `usd_per_million_output`."""
    usd_per_million_cached: Price | None = None
    """The price of a million input tokens that were read from the cache. Null prices them as other input."""
    usd_per_million_output: Price | None = None
    """The price of a million output tokens, in USD. It goes with `usd_per_million_input`."""
    usd_per_million_cache_write: Price | None = None
    """The price of a million input tokens that were written to the cache. Null prices them as other input."""

    def __post_init__(self) -> None:
        prices = self.usd_per_million_input, self.usd_per_million_cached, self.usd_per_million_output
        if self.usd_per_hour is not None and {*prices, self.usd_per_million_cache_write} != {None}:
            raise ConfigError("metric.cost: set usd_per_hour or the prices of tokens, not both")
        if self.usd_per_hour is None and None in (self.usd_per_million_input, self.usd_per_million_output):
            raise ConfigError(
                "metric=cost needs a price: set metric.cost.usd_per_hour, or both "
                "metric.cost.usd_per_million_input and metric.cost.usd_per_million_output"
            )

    @property
    def metric_specs(self) -> list[MetricSpec]:
        by_tokens, by_requests = self.headline
        priced = partial(
            MetricSpec, unit="USD", better="lower", needs_capacity="" if self.usd_per_hour is None else "cost"
        )
        return [
            priced(by_tokens, title="cost per million output tokens", per_request=by_requests),
            priced(by_requests, title="cost per 1,000 requests"),
        ]

    def measure(self, run: Run) -> dict[str, float]:
        if self.usd_per_hour is None:
            usd, served = self._bill(run), run.completed
        else:  # a machine costs what its throughput leads to
            hours = len(run.handle.servers) * run.window.duration_s / 3600
            usd, served = self.usd_per_hour * hours, run.window.completed
        if usd is None:
            run.note("the tokens of some requests could not be counted, so there is no cost")
            return {}
        numbers = {"usd_per_1k_requests": 1000 * usd / len(served)}
        outputs = [record.output_tokens for record in served]
        if None not in outputs and (tokens := sum(filter(None, outputs))):
            numbers["usd_per_million_output_tokens"] = 1e6 * usd / tokens
        return numbers

    def _bill(self, run: Run) -> float | None:
        """For the tokens of the requests that succeeded."""
        input_price, output_price = self.usd_per_million_input or 0, self.usd_per_million_output or 0
        cached_price = input_price if self.usd_per_million_cached is None else self.usd_per_million_cached
        if cached_price != input_price and all(record.cached_tokens is None for record in run.completed):
            run.note("the server does not say how many tokens it reused, so all input was priced in full")
        if (write_price := self.usd_per_million_cache_write) is None:
            write_price = input_price
            if any(record.cache_write_tokens for record in run.completed):
                run.note(
                    "tokens that the server wrote to its cache were priced as other input. If they cost "
                    "more, set metric.cost.usd_per_million_cache_write"
                )
        total = 0.0
        for record in run.completed:
            if record.prompt_tokens is None or (record.output_tokens is None and record.choices):
                return None
            cached, written = record.cached_tokens or 0, record.cache_write_tokens or 0
            total += max(0, record.prompt_tokens - cached - written) * input_price
            total += cached * cached_price + written * write_price
            total += (record.output_tokens or 0) * output_price
        return total / 1e6
