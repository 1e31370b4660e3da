"""Greedy and sampled answers from `generate`, reported token by token."""

from typing import Any

import torch
from torch import Tensor

from inferlab.engine.baseline.call import Call, NothingLeft, branches_in
from inferlab.engine.core.search.logprobs import report
from inferlab.engine.jobs import Job, Logprob, Sampling, Update
from inferlab.engine.trie import ROOT

SCORED_AT_ONCE = 256


class SampleCall(Call):
    def search(self) -> None:
        first = self.jobs[0]
        assert isinstance(first.search, Sampling)
        self._rows = [(job, choice) for job in self.jobs for choice in range(job.n)]
        self._prompt_logprobs = {job.id: self._score(job) for job in self.jobs if job.score_prompt}
        if first.max_tokens == 0:
            self.report([self._update(job, choice, [], 0, None, None) for job, choice in self._rows])
            return

        seed, device = first.search.seed, self.model.device
        self._nodes = torch.full((len(self._rows),), ROOT, dtype=torch.int32, device=device)
        self._look_ahead(step=0)
        with (
            self.model.register_forward_hook(self._keep_logits),
            torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None),
        ):
            if seed is not None:
                torch.manual_seed(seed)
            self.generate(
                [job for job, _ in self._rows],
                eos_token_id=None if first.catalog else sorted(first.stop_ids) or None,
                prefix_allowed_tokens_fn=self._allowed_tokens if first.catalog else None,
                stopping_criteria=[self._after_step],
                **_settings(first.search, first),
            )

    def _look_ahead(self, step: int) -> None:
        if (job := self.jobs[0]).catalog:
            self._branches = branches_in(job.catalog, self.tries, self._nodes, step, job.max_tokens)

    def _allowed_tokens(self, row: int, _: Tensor) -> list[int]:
        """A row that has finished may have none, which transformers would refuse."""
        branches = self._branches
        return branches.tokens[row, branches.lives[row] | branches.finishes[row]].tolist() or [0]

    def _items_completed(self, tokens: Tensor) -> list[int | None]:
        if (catalog := self.jobs[0].catalog) is None:
            return [None] * len(tokens)
        self._nodes, finished = self._branches.follow(tokens)
        pairs = zip(catalog.trie.items[self._nodes.tolist()].tolist(), finished.tolist(), strict=True)
        return [item if is_whole else None for item, is_whole in pairs]

    def _keep_logits(self, model: object, inputs: object, output: Any) -> None:
        self._logits = output.logits[:, -1]  # [rows, vocabulary], before any penalty or temperature

    def _after_step(self, sequences: Tensor, scores: object, **_: object) -> Tensor:
        count, tokens = sequences.shape[1] - self.prompt_len, sequences[:, -1]
        num_top_logprobs = self.jobs[0].logprobs
        logprobs = None if num_top_logprobs is None else _logprobs(self._logits, tokens, num_top_logprobs)
        items = self._items_completed(tokens)
        self._look_ahead(step=count)
        updates = [
            self._update(job, choice, [token], count, logprobs and [logprobs[row]], items[row])
            for row, ((job, choice), token) in enumerate(zip(self._rows, tokens.tolist(), strict=True))
            if not self.ended & {(job.id, choice), (job.id, None)}
        ]
        self.report(updates)
        self.ended.update((update.job_id, update.choice) for update in updates if update.finish_reason)
        if all(update.finish_reason for update in updates):
            raise NothingLeft
        return torch.zeros_like(tokens, dtype=torch.bool)

    def _update(
        self,
        job: Job,
        choice: int,
        ids: list[int],
        count: int,
        logprobs: list[Logprob] | None,
        item: int | None,
    ) -> Update:
        stopped = item is not None if job.catalog else bool(ids) and ids[-1] in job.stop_ids
        return Update(
            job.id,
            choice,
            ids,
            finish_reason="stop" if stopped else "length" if count == job.max_tokens else None,
            logprobs=logprobs,
            prompt_logprobs=self._prompt_logprobs.get(job.id) if count <= 1 else None,
            choices=job.n,
            item=item,
        )

    def _score(self, job: Job) -> list[Logprob]:
        """A prompt's logits would take gigabytes, so they are made for a block of its places at a time.

        Each block replaces the head's input in a pass over one token, as some models go on to scale them.
        """
        ids = torch.tensor(job.prompt, device=self.model.device)
        head, inputs = self.model.get_output_embeddings(), []

        def keep_input(_: object, given: tuple[Tensor]) -> Tensor:
            inputs.append(given[0])
            return given[0][:, :1]

        with head.register_forward_pre_hook(keep_input):
            self.model(ids[None], use_cache=False)
        logprobs = []
        for start in range(0, len(ids) - 1, SCORED_AT_ONCE):
            following = ids[start + 1 :][:SCORED_AT_ONCE]
            block = inputs[0][:, start : start + len(following)]
            with head.register_forward_pre_hook(lambda *_, block=block: block):
                logits = self.model(ids[None, :1], use_cache=False).logits[0]
            logprobs += _logprobs(logits, following, job.logprobs or 0)
        return logprobs


def _settings(sampling: Sampling, job: Job) -> dict[str, Any]:
    """Only what differs from doing nothing, since each setting adds a pass over the logits."""
    settings = {
        "min_new_tokens": sampling.min_tokens if job.stop_ids else None,
        "repetition_penalty": sampling.repetition_penalty,
        "sequence_bias": {(token_id,): bias for token_id, bias in sampling.logit_bias.items()},
    }
    settings = {name: value for name, value in settings.items() if value}
    if sampling.temperature:
        settings |= {
            "do_sample": True,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p or None,
        }
    return settings


def _logprobs(logits: Tensor, tokens: Tensor, num_top_logprobs: int) -> list[Logprob]:
    read = report(logits, tokens, [num_top_logprobs] * len(tokens))
    if logits.is_cuda:
        torch.cuda.synchronize(logits.device)
    return read()
