"""What scoring costs beside the engine's prefill of the same tokens, and whether it equals transformers.

    python benchmarks/fidelity_cost.py REPEAT_FOLDER...

Each folder is a measurement of SmolLM2-135M-Instruct with `+metric=fidelity`. The machine should be idle.
Both sides have their model loaded, and take turns. The prefill gets all texts at once, and caches no prefix.
Last, one answer is read at growing lengths, to show the memory that this takes.
"""

import argparse
import statistics
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from pydantic import TypeAdapter
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.engine import LLM, EngineOptions
from inferlab.plugins.metrics.fidelity.answers import Answer, Kept
from inferlab.plugins.metrics.fidelity.auditing import Auditor
from inferlab.plugins.metrics.fidelity.reading import read
from inferlab.plugins.metrics.fidelity.references import LocalModel
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary
from support.models import SMOLLM

ROUNDS, LENGTHS = 3, (1000, 2000, 7000)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


@torch.no_grad()
def plainly(model, answers):
    """The metrics, from all of transformers' logits at once."""
    margins, divergences = [], []
    for answer in answers:
        logits = model(torch.tensor([answer.prompt + answer.tokens])).logits[0, len(answer.prompt) - 1 : -1]
        for place in range(answer.start, len(answer.tokens)):
            row = logits[place].double()
            margins.append(float(row.max() - row[answer.tokens[place]]))
            if top := answer.top_logprobs and answer.top_logprobs[place]:
                pair = row.softmax(-1)[list(top)], torch.tensor(list(top.values())).double().exp()
                ours, theirs = (torch.cat([p, (1 - p.sum()).clamp(min=1e-6)[None]]) for p in pair)
                divergences.append(float((ours * (ours / theirs).log()).sum()))
    found = {"top1_agreement": margins.count(0) / len(margins), "logit_margin": statistics.fmean(margins)}
    return found | ({"kl_divergence": statistics.fmean(divergences)} if divergences else {})


def peak_growth_mb(work):
    process, is_done, sizes = psutil.Process(), threading.Event(), []

    def watch():
        while not is_done.wait(0.01):
            sizes.append(process.memory_info().rss)

    before, watcher = process.memory_info().rss, threading.Thread(target=watch)
    watcher.start()
    work()
    is_done.set()
    watcher.join()
    return (max(sizes) - before) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    reference, vocabulary = LocalModel(SMOLLM, "cpu"), Vocabulary(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    with LLM(SMOLLM, EngineOptions("cpu", "float32", prefix_caching=False)) as llm:
        for folder in parser.parse_args().folders:
            kept = TypeAdapter(Kept).validate_json((folder / "kept" / "fidelity").read_bytes())
            texts = [answer.prompt + answer.tokens for answer in kept.answers]

            def score(kept=kept):
                return Auditor(reference, vocabulary, "cpu", 10).audit(kept, lambda share, words: None)

            score(Kept(kept.model, kept.tokenizer, kept.answers[:1]))
            ratios = []
            for _ in range(ROUNDS):
                _, prefill_s = timed(lambda texts=texts: llm.generate(texts, max_tokens=1, temperature=0))
                audit, scoring_s = timed(score)
                ratios.append(scoring_s / prefill_s)
            tokens = f"{audit.metrics['fidelity_tokens']:,.0f} of {sum(map(len, texts)):,} tokens"
            print(f"{folder}: {tokens} scored in {scoring_s:.1f} s, and prefilled in {prefill_s:.1f} s")
            print("  ratios:", ", ".join(f"{ratio:.2f}" for ratio in sorted(ratios)))
            for name, plain in (
                plainly(model, kept.answers).items() if "logit_margin" in audit.metrics else ()
            ):
                print(f"  {name}: {audit.metrics[name]:.7f}, and by transformers {plain:.7f}")
    for length in LENGTHS:
        answer = Answer(0, "", [1], list(range(100, 100 + length)), length)
        growth = peak_growth_mb(lambda answer=answer: read(answer, reference, vocabulary))
        all_logits_mb = length * len(vocabulary) * 4 / 1e6
        print(f"{length:,} tokens: {growth:.0f} MB more, where all their logits are {all_logits_mb:.0f} MB")


if __name__ == "__main__":
    main()
