# How many chat users does one replica hold, within limits on the time to first token and per output token?
defaults:
  - override /client: chat

dataset:
  turns: 5
  prefix_len: 64  # a system prompt that all share
  input_len: 32
  output_len: 32
  range_ratio: 0.5
load:
  think_time_s: [1, 3]
  duration_s: 120  # the longest that one load may take. Raise it if loads near the limits are undecided

capacity:
  over: concurrency
  limits:
    p90_ttft_ms: 1000
    p90_tpot_ms: 100
  max_concurrency: 64
  tolerance: 0.2
