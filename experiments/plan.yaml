# How many replicas does this traffic need to keep its limits, and what do they cost?
# Give a server (engine.url), traffic (a trace, or load.rate and lengths), limits and a replica's price.
defaults:
  - override /engine: remote

plan:
  limits:  # the most that each may be, in every window of plan.window_s. Set at least one, of any metric
    p99_ttft_ms: null
    p99_tpot_ms: null
  usd_per_hour: null
