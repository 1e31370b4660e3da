"""Raw log-probabilities, for the jobs that ask to see them."""

from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from inferlab.engine.backends.transfer import download
from inferlab.engine.jobs import Logprob


def rows_at_once(logits: Tensor) -> int:
    """Bounds the memory of work that holds several copies of each row. A GPU needs larger blocks."""
    return 32 if logits.is_cpu else 128


def report(logits: Tensor, tokens: Tensor, counts: list[int]) -> Callable[[], list[Logprob]]:
    """Start on each row's token and its `counts[row]` likeliest. Read the answer once the step is done."""
    most = min(max(counts), logits.shape[1])
    parts, size = [], rows_at_once(logits)
    for rows, chosen in zip(logits.split(size), tokens.split(size), strict=True):
        logprobs = rows.log_softmax(dim=-1, dtype=torch.float32)
        parts.append((logprobs.gather(1, chosen[:, None].long())[:, 0], *logprobs.topk(most)))
    values, best, ids = (download(torch.cat(column)) for column in zip(*parts, strict=True))

    def read() -> list[Logprob]:
        rows = zip(values.tolist(), ids.tolist(), best.tolist(), counts, strict=True)
        return [Logprob(value, array("i", i[:n]), array("f", b[:n])) for value, i, b, n in rows]

    return read
