"""Applies a job's `LogitRules` to rows of logits, in place."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from inferlab.engine.backends.transfer import upload
from inferlab.engine.jobs import Job, LogitRules
from inferlab.engine.steps import Ints


def is_forced(job: Job, step: int) -> bool:
    return job.rules is not None and job.rules.forced_last_id is not None and step == job.max_tokens - 1


def apply_rules(
    job: Job, step: int, history: Ints | None, logits: Tensor, origin: Tensor | float = 0.0
) -> None:
    """`history` is each row's prompt and answer, which is None if the rules need none.

    A repetition penalty scales the distance from `origin`. As in transformers, that is 0 for a sample, and
    for beams each row's logsumexp, so that their log-probabilities are scaled.
    """
    rules = job.rules
    assert rules is not None
    if is_forced(job, step):
        logits.fill_(-torch.inf)[:, rules.forced_last_id].zero_()
        return
    if banned := rules.bad_ids + (sorted(job.stop_ids) if step < rules.min_tokens else []):
        logits.index_fill_(1, upload(banned, logits.device, np.int64), -torch.inf)
    if history is None:
        return
    if (penalty := rules.repetition_penalty) != 1:
        seen = upload(history, logits.device, np.int64)
        scores = logits.gather(1, seen).float() - origin
        scores = torch.where(scores < 0, scores * penalty, scores / penalty)
        logits.scatter_(1, seen, (scores + origin).to(logits.dtype))
    if (places := _banned_after(history, rules, logits.shape[1])).size:
        logits.view(-1).index_fill_(0, upload(places, logits.device, np.int64), -torch.inf)


def _banned_after(history: Ints, rules: LogitRules, vocab_size: int) -> np.ndarray:
    """The flat places of the tokens that would complete a bad word, or repeat an n-gram."""
    length, places = history.shape[1], [np.empty(0, np.int64)]
    if 0 < (size := rules.no_repeat_ngram_size) <= length:
        grams = sliding_window_view(history, size, axis=1)  # [rows, starts, size]
        rows, starts = (grams[:, :, :-1] == history[:, None, length - size + 1 :]).all(axis=2).nonzero()
        places.append(rows * vocab_size + grams[rows, starts, -1])
    for size, words in rules.bad_phrases.items():
        if size - 1 <= length:
            rows, found = (words[:, :-1] == history[:, None, length - size + 1 :]).all(axis=2).nonzero()
            places.append(rows * vocab_size + words[found, -1])
    return np.concatenate(places)
