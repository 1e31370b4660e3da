# The beam search experiment of vLLM's pull request 46422, setting for setting. It is meant for a GPU.
defaults:
  - override /client: chat
  - override /metric: [latency, throughput, resources]

model: Qwen/Qwen3-1.7B
seed: 12345
dataset:
  num_prompts: 20
  input_len: 512
  output_len: 32
request:
  ignore_eos: true
  temperature: 1
load:
  concurrency: 4
  window: all  # as `vllm bench serve` measures
  warmups: 3

hydra:
  sweeper:
    params:
      request.beam_width: 20,60
      request.detokenize_candidates: true,false

columns: [gpu_sm_share]

baseline:
  request.detokenize_candidates: true
