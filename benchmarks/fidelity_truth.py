"""How often `+metric=fidelity` judges servers rightly whose truth is known, over several seeds.

    python benchmarks/fidelity_truth.py PROMPTS.jsonl FOLDER [--gguf PATTERN] [--seeds 10] [--cases WORD...]

Each seed draws 32 prompts from the file. PATTERN names SmolLM2-135M-Instruct's GGUF files, with {} for F16,
Q8_0 or Q4_0, and needs `llama-server` on the PATH. The sweeps stay in FOLDER, and a second run resumes them.
"""

import argparse
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inferlab.engine import LLM, EngineOptions
from inferlab.results.folder import read_sweep
from support.impostors import drops_half, impostor, samples_at
from support.models import SMOLLM
from support.sweeps import RUN

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHOWN = ("top1_agreement", "logit_margin", "excess_surprisal", "beam_score_error", "fidelity_tokens")
PORT = 8791  # a sweep resumes only at the same address


@contextmanager
def behind_impostor(model, *alter, settings=()):
    with (
        LLM(model, EngineOptions(dtype="float32")) as llm,
        impostor(llm, SMOLLM, *alter, port=PORT) as server,
    ):
        yield ["engine=remote", f"engine.url={server.url}", *settings]


def cases(gguf):
    def builtin(*settings):
        return lambda: nullcontext(list(settings))

    def llamacpp(weights, *settings):
        model = [f"model={gguf.format(weights)}", f"metric.fidelity.reference={SMOLLM}"]
        server = ["engine=llamacpp", "engine.flags.parallel=32", "engine.flags.ctx-size=32768"]
        return builtin(*model, *server, *settings)

    sampled, whole = "request.temperature=1", "request.stream=false"
    found = {
        "float32": builtin("engine.dtype=float32"),
        "bfloat16": builtin("engine.dtype=bfloat16"),
        "int8": builtin("engine.quantization=int8"),
        "360M": lambda: behind_impostor(LARGER),
        "half-of-each-prompt": lambda: behind_impostor(SMOLLM, drops_half),
        "temperature-1": builtin("engine.dtype=bfloat16", sampled),
        "temperature-0.7-for-1": lambda: behind_impostor(SMOLLM, samples_at(0.7), settings=[sampled]),
    }
    if gguf:
        found |= {f"llamacpp-{weights}": llamacpp(weights) for weights in ("F16", "Q8_0", "Q4_0")}
        found["llamacpp-F16-unstreamed"] = llamacpp("F16", whole)
        found["llamacpp-F16-temperature-1-unstreamed"] = llamacpp("F16", sampled, whole)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gguf")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cases", nargs="*")
    arguments = parser.parse_args()
    load = ["dataset=prompts", f"dataset.path={arguments.prompts}", "dataset.shuffle=true", "client=chat"]
    load += ["dataset.num_prompts=32", "load.concurrency=32", "load.warmups=0", "tracking.uri=null"]
    load += ["+metric=fidelity", f"seed={','.join(map(str, range(arguments.seeds)))}"]

    print("| server | same | undecided | differs |", " | ".join(SHOWN), "|")
    offered = cases(arguments.gguf)
    for name in arguments.cases or offered:
        folder = arguments.folder / name
        with offered[name]() as settings:
            subprocess.run([RUN, *load, *settings, f"output_dir={folder}"], stdout=sys.stderr, check=True)
        points = read_sweep(folder).points
        outcomes = Counter(point.outcome("same_model") for point in points)
        means = ([value for point in points for value in point.values(metric)] for metric in SHOWN)
        cells = [outcomes[outcome] for outcome in ("same", "undecided", "differs")]
        cells += [f"{fmean(values):.4g}" if values else "" for values in means]
        print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
