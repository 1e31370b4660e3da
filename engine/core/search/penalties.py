"""A sample's changes to its logits: biases, penalties for repeating, and no end before `min_tokens`."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.backends.transfer import upload
from inferlab.engine.jobs import Job, Sampling
from inferlab.engine.steps import Scheduled, UnitKey


def is_penalized(entry: Scheduled) -> bool:
    sampling = entry.key.job.sampling
    return bool(sampling.logit_bias or sampling.minds_repeats or (entry.step or 0) < sampling.min_tokens)


@dataclass(frozen=True)
class _Biases:
    sampling: Sampling  # kept alive, so that its id is not used again
    ids: Tensor
    values: Tensor


@dataclass(frozen=True)
class _JobIds:
    job: Job  # kept alive, so that its id is not used again
    prompt: Tensor  # its distinct tokens, if repeating them has a penalty
    stop_ids: Tensor


@dataclass
class _State:
    biases: _Biases
    of_job: _JobIds
    generated: Tensor  # on the device, which knows each token first


class Penalties:
    """Nothing is kept that is as large as the vocabulary for each sample, and all goes with its sample."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states: WeakKeyDictionary[UnitKey, _State] = WeakKeyDictionary()
        self._jobs: WeakValueDictionary[int, _JobIds] = WeakValueDictionary()
        self._biases: WeakValueDictionary[int, _Biases] = WeakValueDictionary()  # one for each request

    def apply(self, entry: Scheduled, logits: Tensor) -> None:
        sampling, state = entry.key.job.sampling, self._states.get(entry.key) or self._start(entry.key)
        if sampling.logit_bias:
            logits.index_add_(0, state.biases.ids, state.biases.values)
        # A token that is listed twice is written twice, with the same value.
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.cat([state.of_job.prompt, state.generated])
            before = logits[seen]
            logits[seen] = torch.where(before > 0, before / penalty, before * penalty)
        if sampling.presence_penalty:
            logits[state.generated] -= sampling.presence_penalty
        if sampling.frequency_penalty:
            each = logits.new_full(state.generated.shape, -sampling.frequency_penalty)
            logits.index_add_(0, state.generated, each)
        if (entry.step or 0) < sampling.min_tokens:
            logits.index_fill_(0, state.of_job.stop_ids, -torch.inf)

    def count(self, key: UnitKey, token: Tensor) -> None:
        if key.job.sampling.minds_repeats:
            state = self._states[key]
            state.generated = torch.cat([state.generated, token])

    def _start(self, key: UnitKey) -> _State:
        job, sampling, device = key.job, key.job.sampling, self._device
        if (biases := self._biases.get(id(sampling))) is None:
            ids, values = list(sampling.logit_bias), list(sampling.logit_bias.values())
            biases = _Biases(sampling, upload(ids, device, np.int64), upload(values, device, np.float32))
            self._biases[id(sampling)] = biases
        if (of_job := self._jobs.get(id(job))) is None:
            prompt = np.unique(job.prompt if sampling.repetition_penalty != 1 else [])
            of_job = _JobIds(
                job, upload(prompt, device, np.int64), upload(job.sorted_stop_ids, device, np.int64)
            )
            self._jobs[id(job)] = of_job
        state = self._states[key] = _State(biases, of_job, generated=of_job.stop_ids[:0])
        return state
