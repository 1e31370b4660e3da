"""Jobs of every kind, which together reach every kernel."""

from inferlab.engine.jobs import Beams, Job, Sampling
from support.core import catalog_job, prompt_of

ENDS = frozenset(range(0, 512, 9))
EVERY_SETTING = Sampling(0.8, 0.9, 20, 0.01, 1, 2, 0.1, 0.1, 1.1, {7: 1.0})
ITEMS = [[5, 6], [5], [7, 8, 9], [7, 3], [9, 9, 9]]
CATALOG_JOBS = [
    catalog_job(10, prompt_of(7), ITEMS, Beams(widths=(2, 3)), 3),
    catalog_job(11, prompt_of(6), ITEMS[:4], Beams(), 2, eos_id=2),
    catalog_job(12, prompt_of(5), ITEMS, Sampling(), eos_id=2),
]
MIXED_JOBS = [
    Job(0, prompt_of(35), 4, Beams(), 5, ENDS),
    Job(1, prompt_of(18, 1), 4, Sampling(frequency_penalty=0.5), logprobs=2, score_prompt=True),
    Job(
        2,
        prompt_of(3, 2),
        3,
        Beams(stop_checker=lambda beams, rows: [[t % 5 == 0 for t in row] for row in rows]),
        2,
    ),
]
