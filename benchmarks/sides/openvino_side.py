"""OpenVINO GenAI's side of peers.py. It keeps its KV cache in 8 bits at both precisions."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openvino
import openvino_genai
from turns import Work, take_turns

WEIGHT_FORMATS = {"float32": "fp32", "int8": "int8"}


def exported(model: str, precision: str) -> Path:
    folder = Path(sys.prefix, "models", f"{model.replace('/', '--')}-{precision}")
    if not (folder / "openvino_model.bin").exists():
        command = [
            sys.executable,
            "-m",
            "optimum.commands.optimum_cli",
            "export",
            "openvino",
            "--model",
            model,
        ]
        command += ["--task", "text-generation-with-past", "--weight-format", WEIGHT_FORMATS[precision]]
        subprocess.run([*command, folder], stdout=sys.stderr, check=True)
    return folder


def main(model: str, precision: str) -> None:
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.cache_size = 2  # GB, which holds every workload
    scheduling.max_num_batched_tokens = 2048  # so that prompts are read in large chunks
    pipeline = openvino_genai.ContinuousBatchingPipeline(exported(model, precision), scheduling, "CPU")

    def prepare(work: Work) -> Callable[[], list[list[int]]]:
        settings = openvino_genai.GenerationConfig()
        settings.max_new_tokens, settings.ignore_eos = work.max_tokens, True
        settings.num_beams = settings.num_return_sequences = work.width
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in work.prompts]
        return lambda: [
            one.m_generation_ids[0] for one in pipeline.generate(tensors, [settings] * len(tensors))
        ]

    take_turns(f"OpenVINO GenAI {openvino_genai.__version__.split('-')[0]}", prepare)


if __name__ == "__main__":
    main(*sys.argv[1:])
