# How does the built-in engine compare with vLLM on the same cores? It needs `vllm` on the PATH.
defaults:
  - override /metric: [latency, throughput, efficiency]

seed: 12345
repeats: 3
dataset:
  num_prompts: 4
  input_len: 512
  output_len: 32
load:
  concurrency: null  # all together

# One key sets the dtype of both engines and of the roofline. With AVX-512 bf16, bfloat16 is faster.
metric:
  efficiency:
    dtype: float32
engine:
  dtype: ${metric.efficiency.dtype}
  flags:
    dtype: ${metric.efficiency.dtype}

cases:
  width_20: {request.beam_width: 20}
  width_60: {request.beam_width: 60}
  greedy_1: {dataset.num_prompts: 1, dataset.input_len: 128, dataset.output_len: 128}
  greedy_16: {dataset.num_prompts: 16, dataset.output_len: 128}
  long_prompt: {dataset.num_prompts: 1, dataset.input_len: 6758, dataset.output_len: 1}

hydra:
  sweeper:
    params:
      engine: vllm,builtin  # vLLM first, so that its absence stops the run at once

baseline:
  engine: vllm
