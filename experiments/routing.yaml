# What does sticky routing buy? The same conversations go to two replicas under each policy.

dataset:
  num_prompts: 9
  turns: 6
  prefix_len: 128  # a system prompt that all share
  input_len: 96
  output_len: 16
  range_ratio: 0.5
load:
  concurrency: 9
  think_time_s: [0.5, 3]
  window: all  # these sessions, from their first turn to their last
engine:
  replicas: 2

hydra:
  sweeper:
    params:
      load.routing: round_robin,least_busy,sticky

baseline:
  load.routing: round_robin
