"""Points from a flag, as other tools take them, to its key."""

from collections.abc import Sequence
from dataclasses import fields

from inferlab.config.catalog import discover
from inferlab.config.options import SweepOptions
from inferlab.config.schema import defaults_of, flatten, suggestion
from inferlab.config.sources import POINT_KEYS
from inferlab.contracts.options import LoadOptions, RequestOptions

# Those of `vllm bench serve` whose keys have other names.
RENAMED = {
    "base_url": "engine=remote engine.url=URL",
    "url": "engine=remote engine.url=URL",
    "host": "engine=remote engine.url=URL",
    "port": "engine=remote engine.url=URL",
    "backend": "client=NAME",
    "endpoint": "client=NAME",
    "dataset_name": "dataset=NAME",
    "dataset_path": "dataset=prompts dataset.path=FILE",
    "experiment": "+experiment=NAME",
    "request_rate": "load.rate=VALUE",
    "max_concurrency": "load.concurrency=VALUE",
    "num_warmups": "load.warmups=VALUE",
    "use_beam_search": "request.beam_width=VALUE",
    "result_dir": "output_dir=DIR",
}


def advice_for_flags(arguments: Sequence[str]) -> str:
    """No value is repeated, as one may be a secret."""
    owners: list[tuple[str, type]] = [("request", RequestOptions), ("load", LoadOptions)]
    for offer in discover().offers:
        owners.append((f"metric.{offer.name}" if offer.kind == "metric" else offer.kind, offer.cls))
    keys = [*POINT_KEYS, "dataset", "client", "engine", "metric"]
    keys += [f"{group}.{option.name}" for group, cls in owners for option in fields(cls)]
    keys += flatten(defaults_of(SweepOptions))
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("-")]
    return " ".join(["run takes KEY=VALUE in place of flags.", *(_advice(flag, keys) for flag in flags)])


def _advice(flag: str, keys: list[str]) -> str:
    name = flag.lstrip("-").replace("-", "_").removeprefix("random_")
    matches = (f"{key}=VALUE" for key in keys if name in (key, key.rpartition(".")[2]))
    if setting := RENAMED.get(name) or next(matches, None):
        return f"For {flag}, write {setting}."
    return f"There is no key for {flag}.{suggestion(name, keys)}"
