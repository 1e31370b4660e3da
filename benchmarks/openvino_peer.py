"""OpenVINO GenAI's side of peers.py, which runs this in a Python that has openvino-genai.

For each line of JSON that it reads, it generates the answers and prints the seconds that this took.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main(exported_model: str) -> None:
    scheduling = openvino_genai.SchedulerConfig()
    scheduling.cache_size = 2  # GB, which holds every workload
    scheduling.max_num_batched_tokens = 2048  # so that prompts are read in large chunks
    pipeline = openvino_genai.ContinuousBatchingPipeline(exported_model, scheduling, "CPU")
    for line in sys.stdin:
        prompts, output_len, width = json.loads(line)
        settings = openvino_genai.GenerationConfig()
        settings.max_new_tokens, settings.ignore_eos = output_len, True
        settings.num_beams = settings.num_return_sequences = width
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        started = time.perf_counter()
        results = pipeline.generate(tensors, [settings] * len(prompts))
        seconds = time.perf_counter() - started
        lengths = [len(answer) for result in results for answer in result.m_generation_ids]
        if lengths != [output_len] * width * len(prompts):
            sys.exit(f"OpenVINO's answers have {lengths} tokens")
        print(seconds, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
