# How much faster is the built-in beam search than transformers', and how near is it to the roofline?
defaults:
  - override /metric: [latency, throughput, efficiency]

seed: 12345
dataset:
  num_prompts: 4
  input_len: 512
  output_len: 32
load:
  concurrency: 4
  window: all  # one batch, measured whole

hydra:
  sweeper:
    params:
      engine: builtin,transformers
      request.beam_width: 20,60

baseline:
  engine: transformers
