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
  concurrency: 16

cases:
  width_20: {request.beam_width: 20}
  width_60: {request.beam_width: 60}
  greedy_1: {dataset.num_prompts: 1, dataset.input_len: 128, dataset.output_len: 128}
  greedy_16: {dataset.num_prompts: 16, dataset.output_len: 128}
  long_prompt: {dataset.num_prompts: 1, dataset.input_len: 6758, dataset.output_len: 1}

hydra:
  sweeper:
    params:
      engine: builtin,vllm

baseline:
  engine: vllm
