# What is the highest request rate that the engine serves within these latency limits?

dataset:
  num_prompts: 4000  # enough to keep the highest rate up for the whole duration
  input_len: 64
  output_len: 32
load:
  concurrency: null  # a cap would hold the queue in the client, where the limits do not see it
  duration_s: 30

capacity:
  limits:
    p90_ttft_ms: 1000
    p90_tpot_ms: 100
  min_rate: 0.25
  max_rate: 64
  tolerance: 0.1
