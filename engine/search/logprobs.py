"""Raw log-probabilities, for the jobs that ask to see them."""

from collections.abc import Callable

import torch
from torch import Tensor

from inferlab.engine.backends.transfer import download
from inferlab.engine.jobs import Logprob

# Bounds the memory of work that holds a few float32 copies of each row of logits.
ROWS_AT_ONCE = 128


def report(logits: Tensor, tokens: Tensor, counts: list[int]) -> Callable[[], list[Logprob]]:
    """Start on each row's token and its `counts[row]` likeliest. Read the answer once the step is done."""
    most = min(max(counts), logits.shape[1])
    parts = []
    for rows, chosen in zip(logits.split(ROWS_AT_ONCE), tokens.split(ROWS_AT_ONCE), strict=True):
        logprobs = rows.log_softmax(dim=-1, dtype=torch.float32)
        parts.append((logprobs.gather(1, chosen[:, None].long())[:, 0], *logprobs.topk(most)))
    values, best, ids = (download(torch.cat(column)) for column in zip(*parts, strict=True))

    def read() -> list[Logprob]:
        rows = zip(values.tolist(), ids.tolist(), best.tolist(), counts, strict=True)
        return [Logprob(value, list(zip(i[:n], b[:n], strict=True))) for value, i, b, n in rows]

    return read
