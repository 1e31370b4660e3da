"""What 8-bit weights and a 16-bit cache cost in perplexity, on the CPU.

python benchmarks/perplexity.py QUESTIONS [--model MODEL]

QUESTIONS is MT-Bench's question.jsonl, or any file whose rows have `turns`. Each turn is scored by itself.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from inferlab.contracts.specs import SMALL_MODEL
from inferlab.engine import LLM, EngineOptions

SETTINGS = {
    "float32": EngineOptions(device="cpu", dtype="float32"),
    "float16 cache": EngineOptions(device="cpu", cache_dtype="float16"),
    "int8": EngineOptions(device="cpu", quantization="int8"),
    "both": EngineOptions(device="cpu", quantization="int8", cache_dtype="float16"),
}


def losses(model: str, options: EngineOptions, texts: list[str]) -> list[float]:
    """Of each token but a text's first."""
    with LLM(model, options) as llm:
        outputs = llm.generate(texts, max_tokens=0, echo=True, logprobs=0)
    return [-token.logprob for output in outputs for token in output.logprobs[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL)
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.questions.read_text().splitlines())
    texts = [turn for row in rows for turn in row["turns"]]

    found = {name: losses(arguments.model, options, texts) for name, options in SETTINGS.items()}
    for name, own in found.items():
        excess = [loss - exact for loss, exact in zip(own, found["float32"], strict=True)]
        change, error = statistics.mean(excess), statistics.stdev(excess) / len(excess) ** 0.5
        print(
            f"{name:14} perplexity {math.exp(statistics.mean(own)):.3f} on {len(own)} tokens: "
            f"{math.expm1(change):+.2%}, with a standard error of {error:.2%}"
        )


if __name__ == "__main__":
    main()
