"""Makes a plan without its report, and holds it against a fleet of batching servers over real sockets."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np

from inferlab.config.compose import Composer
from inferlab.config.points import build_point
from inferlab.config.registry import discover
from inferlab.measure.measurement import measure
from inferlab.results.publish import Publisher
from inferlab.sweep.run import Sweep
from support.batching_server import batching_fleet

SAMPLES_MS = {
    "ttft": lambda record: 1000 * (record.first_token_s - record.sent_s),
    "e2el": lambda record: 1000 * (record.finished_s - record.sent_s),
    "tpot": lambda record: (
        1000 * (record.finished_s - record.first_token_s) / max(1, record.output_tokens - 1)
    ),
}


def plan(folder, *overrides):
    """The answer, and its sentences as one text."""
    folder.mkdir(exist_ok=True)
    composer = Composer(discover(), ["+experiment=plan", "tracking.uri=null", *overrides])
    sweep = Sweep(composer, folder, Publisher(None))
    with closing(sweep.runner):
        sweep.run()
    index = sweep.save_index()
    return index.plans[0], "\n".join(index.findings)


def as_long_as_planned(folder, answer):
    """Overrides that make synthetic traffic last as long as the plan's did."""
    config = json.loads((folder / answer.prediction / "0" / "result.json").read_text())["config"]
    if duration_s := config["load"]["duration_s"]:
        return [f"load.duration_s={duration_s}", f"dataset.num_prompts={config['dataset']['num_prompts']}"]
    return []


def worst_of_fleet(settings, replicas, traffic, limits, window_s):
    """Each limited percentile in its worst window. One begins at each request that leaves it room."""
    with batching_fleet([replace(settings, seed=100 + number) for number in range(replicas)]) as servers:
        urls = json.dumps([server.url for server in servers])
        composer = Composer(discover(), ["engine=remote", f"engine.url={urls}", *traffic])
        point = build_point(composer.point([]).config, composer.registry)
        with point.engine.start(point.launch(None)) as handle:
            measurement = measure(point, handle)
    assert not any(record.error for record in measurement.records)
    records = sorted(
        (r for r in measurement.records if r.index in measurement.in_window), key=lambda r: r.sent_s
    )
    sent_s = np.array([record.sent_s for record in records])
    starts_s = sent_s[sent_s <= max(sent_s[0], sent_s[-1] - window_s)]
    spans = list(zip(sent_s.searchsorted(starts_s), sent_s.searchsorted(starts_s + window_s), strict=True))
    found = {}
    for metric in limits:
        percent, time, _ = metric.split("_")
        samples = np.array(list(map(SAMPLES_MS[time], records)))
        found[metric] = float(max(np.percentile(samples[a:b], float(percent[1:])) for a, b in spans))
    return found
