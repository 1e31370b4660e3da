# What does truncating a long prompt save, and does the side or the strategy matter?
defaults:
  - override /client: chat

dataset:
  num_prompts: 4
  input_len: 1024
  output_len: 16
load:
  window: all  # one batch, measured whole

hydra:
  sweeper:
    params:
      request.truncate_prompt_tokens: 128,512,2048  # the last cuts nothing

cases:
  left: {request.truncation_side: left}
  right: {request.truncation_side: right}
  turns: {request.truncation_strategy: turns}

baseline:
  request.truncate_prompt_tokens: 2048
columns: [total_input_tokens]
