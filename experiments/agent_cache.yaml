# What does the prefix cache gain for agents, turn by turn, and how large must it be?
# These sessions end up holding 0.2 GiB of KV cache, for SmolLM2-135M in float32.

dataset:
  num_prompts: 6
  turns: 6
  prefix_len: 256  # the tools and the system prompt, which all share
  input_len: 96  # a tool's result
  output_len: 16
load:
  concurrency: 6
  think_time_s: [0.5, 2]  # the tool's own time
  window: all  # these six sessions, from their first turn to their last

cases:
  no cache: {engine.prefix_caching: false}
  small: {engine.cache_gb: 0.06}
  medium: {engine.cache_gb: 0.12}
  large: {engine.cache_gb: 0.5}

baseline:
  case: no cache
