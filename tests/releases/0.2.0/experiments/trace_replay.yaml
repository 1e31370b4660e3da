# What does prefix caching gain on this traffic? Set dataset.path to replay a trace of your own.
defaults:
  - override /dataset: timed_trace
  - override /metric: [latency, throughput, server]

dataset:
  path: ${experiment_file:made_up_trace.jsonl}

hydra:
  sweeper:
    params:
      engine.prefix_caching: false,true

baseline:
  engine.prefix_caching: false
