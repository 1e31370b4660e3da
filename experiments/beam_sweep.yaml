# What does beam width cost, and how much of that is wasted on turning candidates into text?
defaults:
  - override /client: chat

seed: 12345
dataset:
  num_prompts: 8
  input_len: 512
  output_len: 32
request:
  ignore_eos: true
load:
  concurrency: 4
  window: all  # as `vllm bench serve` measures

hydra:
  sweeper:
    params:
      request.beam_width: 4,20,60
      request.detokenize_candidates: true,false

baseline:
  request.detokenize_candidates: true
