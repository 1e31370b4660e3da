# What is the highest request rate that the engine serves within these latency limits?

dataset:
  input_len: 64
  output_len: 32
load:
  concurrency: null  # a cap would hold the queue in the client, where the limits do not see it

capacity:
  limits:
    p90_ttft_ms: 1000
    p90_tpot_ms: 100
  min_rate: 0.25
  max_rate: 64
  tolerance: 0.1
