defaults:
  - override /dataset: prompts
  - override /client: chat

repeats: 2
dataset:
  path: prompts.txt
  output_len: 4
engine:
  dtype: float32
hydra:
  sweeper:
    params:
      request.beam_width: 1,2
baseline:
  request.beam_width: 1
