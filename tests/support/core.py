"""Drives the engine's core, and gives the plain reference that its answers are compared with."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from inferlab.engine.core import startup
from inferlab.engine.jobs import Job
from inferlab.engine.models.files import ModelFiles
from inferlab.engine.options import EngineOptions
from inferlab.engine.steps import CancelFlag
from inferlab.engine.trie import Catalog, build_trie


def small_engine(model, **options):
    defaults = {"device": "cpu", "dtype": "float32", "cache_gb": 0.01}
    return startup.start(ModelFiles(model), EngineOptions(**{**defaults, **options}))


def engine_on(backend, model, monkeypatch, device=None, self_test=False, **options):
    """An engine with a backend of the test's choice, on the CPU or on `device`."""
    with monkeypatch.context() as patch:
        patch.setattr(
            startup,
            "choose_backend",
            lambda _, shape, cpu, dtype, storage: (backend(shape, device or cpu, dtype), ()),
        )
        if not self_test:
            patch.setattr(startup, "self_test", lambda *_, graphs: None)
        return small_engine(model, max_batch_rows=16, **options)


def before_each_block(monkeypatch, act):
    """Every backend reads its cancel flag between blocks of layers, whatever it fuses or replays."""
    check = CancelFlag.check
    monkeypatch.setattr(CancelFlag, "check", lambda flag: (act(), check(flag)))


def prompt_of(length, seed=0, vocab_size=512):
    generator = random.Random(seed)
    return [generator.randrange(3, vocab_size) for _ in range(length)]


def trie_of(items):
    ids = [token for item in items for token in item]
    return build_trie(np.array(ids, np.int32), np.array([len(item) for item in items], np.int32))


def catalog_job(job_id, prompt, items, search, n=1, eos_id=None, max_tokens=None, **fields):
    catalog = Catalog(trie_of(items), eos_id)
    ends = frozenset({eos_id} - {None})
    return Job(job_id, prompt, max_tokens or catalog.longest, search, n, ends, catalog=catalog, **fields)


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    first: object = None
    last: object = None


class Answers:
    """Joins updates into each job's answers."""

    def __init__(self):
        self._answers = defaultdict(lambda: defaultdict(Answer))

    def add(self, updates):
        for update in updates:
            answer = self._answers[update.job_id][update.choice]
            assert answer.last is None or answer.last.finish_reason is None
            answer.token_ids += update.token_ids
            answer.logprobs += update.logprobs or []
            answer.first, answer.last = answer.first or update, update

    def __getitem__(self, job_id):
        return [answer for _, answer in sorted(self._answers[job_id].items())]

    def ids(self, job_id):
        return [answer.token_ids for answer in self[job_id]]


def held_pages(engine):
    stats = engine.stats()
    return stats.total_pages - stats.free_pages - stats.cached_pages


def answer(engine, *jobs, so_far=()):
    answers = Answers()
    answers.add(so_far)
    for job in jobs:
        engine.add(job)
    while engine.busy():
        answers.add(engine.update(engine.run(engine.schedule())))
    return answers


def rounded_by_rows(matrix):
    """The textbook's 8 bits: each row to 255 levels, with no mixing."""
    step = matrix.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (matrix / step).round() * step


class Reference:
    """transformers' forward pass with no cache, and beam search as its rules read."""

    def __init__(self, model, int8=False, loader=AutoModelForCausalLM):
        self._model = loader.from_pretrained(model, dtype=torch.float32)
        self._sums = {}  # every backend's test asks for the same ones
        for layer in self._model.modules():
            if int8 and isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(rounded_by_rows(layer.weight.detach()))
                layer.register_forward_pre_hook(lambda _, inputs: rounded_by_rows(*inputs))

    @torch.inference_mode()
    def logprobs(self, sequences):
        return self._model(torch.tensor(sequences)).logits.log_softmax(-1)

    def greedy(self, prompt, count, adjust=lambda logits, generated: logits):
        generated = []
        for _ in range(count):
            with torch.inference_mode():
                logits = self._model(torch.tensor([prompt + generated])).logits[0, -1]
                generated.append(int(adjust(logits, generated).argmax()))
        return generated

    def beams(self, job, finishes=lambda tokens: False):
        """The best (tokens, score) pairs."""
        *_, (live, pool) = self.beam_steps(job, finishes)
        scored = [(tokens, beam_score(job, tokens, total)) for tokens, total in pool + live]
        return sorted(scored, key=lambda beam: -beam[1])[: job.n]

    def beam_steps(self, job, finishes=lambda tokens: False):
        """The live and the finished (tokens, sum) pairs after each step. It never stops early."""
        live, pool = [([], 0.0)], []
        for width in asked_widths(job):
            if not live:
                break
            rows = self.logprobs([job.prompt + tokens for tokens, _ in live])[:, -1]
            values, ids = rows.topk(min(2 * width, rows.shape[1]))
            grown = []
            for (tokens, total), row_values, row_ids in zip(live, values.tolist(), ids.tolist(), strict=True):
                for value, token in zip(row_values, row_ids, strict=True):
                    ends = token in job.stop_ids or finishes([*tokens, token])
                    (pool if ends else grown).append(([*tokens, token], total + value))
            live = sorted(grown, key=lambda beam: -beam[1])[:width]
            yield live, list(pool)

    def sum_of(self, prompt, tokens):
        if (key := (tuple(prompt), tuple(tokens))) not in self._sums:
            rows = self.logprobs([prompt + tokens])[0, len(prompt) - 1 :]
            self._sums[key] = float(rows[range(len(tokens)), tokens].sum())
        return self._sums[key]

    def every_item(self, job, items):
        """The best (item, score) pairs, by scoring each one that fits."""
        scores = {
            index: beam_score(job, list(tokens), self.sum_of(job.prompt, list(tokens)))
            for tokens, index in answers_in(job, items).items()
        }
        return sorted(scores.items(), key=lambda pair: -pair[1])[: job.n]

    def catalog_beams(self, job, items):
        """The best (item, score) pairs of a search that may be narrow."""
        answers, live, pool = answers_in(job, items), [()], []
        for step, width in enumerate(asked_widths(job)):
            going_on = [tokens for tokens in answers if len(tokens) > step and tokens[:step] in live]
            sums = {tokens[: step + 1]: None for tokens in going_on}
            sums = {tokens: self.sum_of(job.prompt, list(tokens)) for tokens in sums}
            pool += [(answers[one], beam_score(job, list(one), sums[one])) for one in sums if one in answers]
            continued = {tokens[: step + 1] for tokens in going_on if len(tokens) > step + 1}
            live = sorted(continued, key=sums.get, reverse=True)[:width]
        return sorted(pool, key=lambda pair: -pair[1])[: job.n]

    @torch.inference_mode()
    def own_beams(self, prompt, width, steps):
        """transformers' own search. With no EOS token its rules are ours, and a score is the plain sum."""
        settings = GenerationConfig(num_beams=width, num_return_sequences=width, length_penalty=0.0)
        settings.update(max_new_tokens=steps, output_scores=True, return_dict_in_generate=True)
        self._model.generation_config = GenerationConfig()  # without the model's EOS token
        found = self._model.generate(torch.tensor([prompt]), generation_config=settings)
        return list(
            zip(found.sequences[:, len(prompt) :].tolist(), found.sequences_scores.tolist(), strict=True)
        )


def asked_widths(job):
    widths = job.search.widths or (job.n,)
    return [widths[min(step, len(widths) - 1)] for step in range(job.max_tokens)]


def answers_in(job, items):
    """The index of each item that fits, by its tokens with their end."""
    end = () if job.catalog.eos_id is None else (job.catalog.eos_id,)
    pairs = [((*item, *end), index) for index, item in enumerate(items)]
    return {tokens: index for tokens, index in reversed(pairs) if len(tokens) <= job.max_tokens}


def beam_score(job, tokens, total):
    length = len(job.prompt + tokens) - (tokens[-1] in job.stop_ids | job.search.eos_ids)
    return total / length**job.search.length_penalty
