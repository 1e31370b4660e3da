# How many chat users does one replica hold, within limits on the first token and the time for each?
defaults:
  - override /client: chat

dataset:
  num_prompts: 400  # sessions: enough to keep the most users busy for the whole duration
  turns: 5
  prefix_len: 64  # a system prompt that all share
  input_len: 32
  output_len: 32
  range_ratio: 0.5
load:
  think_time_s: [1, 3]
  duration_s: 40  # long enough that the start, when all users ask at once, is under a tenth of the turns

capacity:
  over: concurrency
  limits:
    p90_ttft_ms: 1000
    p90_tpot_ms: 100
  max_concurrency: 64
  tolerance: 0.2
