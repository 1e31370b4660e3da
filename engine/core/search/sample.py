"""One sampled or greedy answer. A job's `n` samples share their prompt's pages through the page pool."""

from inferlab.engine.core.search.unit import Scheduled, Unit
from inferlab.engine.jobs import GREEDY_BELOW, Job, Logprob, Sampling, Update, pages_for
from inferlab.engine.state.prefix import Prefix
from inferlab.engine.trie import ROOT


class Sample(Unit):
    resumes = True

    def __init__(self, job: Job, prefix: Prefix, sampling: Sampling, choice: int) -> None:
        super().__init__(job, prefix, rows=1, choice=choice)
        self.sampling = sampling
        self.node = ROOT  # that `generated` leads to, in the job's catalog
        always = sampling.logit_bias or sampling.minds_repeats
        self.penalized_picks = self.most_picks if always else sampling.min_tokens  # counted from the first
        self.is_simple = _is_simple(job, sampling)

    def next_sibling(self) -> Unit | None:
        choice = self.choice + 1
        return Sample(self.job, self.prefix, self.sampling, choice) if choice < self.job.n else None

    def pages_needed(self) -> tuple[int, int]:
        return pages_for(len(self.job.prompt) + self.picks), 0

    def decode(self) -> Scheduled:
        self.computed += 1
        self.picks += 1
        return Scheduled(self, self.computed - 1, 1, from_seats=True)

    def accept_simple(self, token: int) -> Update:
        """As `accept`, with less work for the tokens between an answer's first and its last."""
        job = self.job
        if not 0 < len(self.generated) < job.max_tokens - 1 or token in job.end_ids:
            return self.accept(token)
        self.generated.append(token)
        return Update(
            job.id, self.choice, [token], None, None, None, self.prefix.cached_tokens or 0, None, job.n
        )

    def accept(
        self, token: int, logprob: Logprob | None = None, node: int = ROOT, is_item: bool = False
    ) -> Update:
        job = self.job
        is_first = not self.generated
        new = [token] if job.max_tokens else []
        self.generated.extend(new)
        self.node = node
        stopped = is_item if job.catalog else not job.end_ids.isdisjoint(new)
        self.ended = stopped or len(self.generated) == job.max_tokens
        return Update(
            job.id,
            self.choice,
            new,
            finish_reason="stop" if stopped else "length" if self.ended else None,
            logprobs=None if logprob is None else [logprob] * len(new),
            prompt_logprobs=self.prompt_logprobs if is_first and job.score_prompt else None,
            cached_tokens=self.prefix.cached_tokens or 0,
            choices=job.n,
            item=int(job.catalog.trie.items[node]) if job.catalog and is_item else None,
        )


def _is_simple(job: Job, sampling: Sampling) -> bool:
    """Penalties aside, it needs only its temperature: no filter, seed, catalog or logprobs."""
    if job.catalog is not None or job.logprobs is not None:
        return False
    is_filtered = sampling.top_k or sampling.min_p or sampling.top_p < 1
    return sampling.temperature < GREEDY_BELOW or (sampling.seed is None and not is_filtered)
