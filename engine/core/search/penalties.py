"""A sample's changes to its logits: biases, penalties for repeating, and no end before `min_tokens`."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from inferlab.engine.backends.transfer import upload
from inferlab.engine.core.search.sample import Sample
from inferlab.engine.jobs import Sampling
from inferlab.engine.state.prefix import Prefix


def is_penalized(sample: Sample) -> bool:
    return sample.picks <= sample.penalized_picks


@dataclass(frozen=True)
class _Biases:
    sampling: Sampling  # kept alive, so that its id is not used again
    ids: Tensor
    values: Tensor


@dataclass
class _State:
    biases: _Biases
    end_ids: Tensor
    generated: Tensor  # on the device, which knows each token first


class Penalties:
    """Nothing is kept that is as large as the vocabulary for each sample, and all goes with its sample."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states: WeakKeyDictionary[Sample, _State] = WeakKeyDictionary()
        self._prompts: WeakKeyDictionary[Prefix, Tensor] = WeakKeyDictionary()  # one for each job
        self._biases: WeakValueDictionary[int, _Biases] = WeakValueDictionary()  # one for each request

    def apply(self, sample: Sample, logits: Tensor) -> None:
        sampling, state = sample.sampling, self._states.get(sample) or self._start(sample)
        if sampling.logit_bias:
            logits.index_add_(0, state.biases.ids, state.biases.values)
        # A token that is listed twice is written twice, with the same value.
        if (penalty := sampling.repetition_penalty) != 1:
            seen = torch.cat([self._prompts[sample.prefix], state.generated])
            before = logits[seen]
            logits[seen] = torch.where(before > 0, before / penalty, before * penalty)
        if sampling.presence_penalty:
            logits[state.generated] -= sampling.presence_penalty
        if sampling.frequency_penalty:
            each = logits.new_full(state.generated.shape, -sampling.frequency_penalty)
            logits.index_add_(0, state.generated, each)
        if sample.picks <= sampling.min_tokens:
            logits.index_fill_(0, state.end_ids, -torch.inf)

    def count(self, sample: Sample, token: Tensor) -> None:
        if sample.sampling.minds_repeats:
            state = self._states[sample]
            state.generated = torch.cat([state.generated, token])

    def _start(self, sample: Sample) -> _State:
        sampling, device = sample.sampling, self._device
        if (biases := self._biases.get(id(sampling))) is None:
            ids, values = list(sampling.logit_bias), list(sampling.logit_bias.values())
            biases = _Biases(sampling, upload(ids, device, np.int64), upload(values, device, np.float32))
            self._biases[id(sampling)] = biases
        if sampling.repetition_penalty != 1 and sample.prefix not in self._prompts:
            self._prompts[sample.prefix] = upload(np.unique(sample.job.prompt), device, np.int64)
        end_ids = upload(list(sample.job.end_ids), device, np.int64)
        state = self._states[sample] = _State(biases, end_ids, generated=end_ids[:0])
        return state
