# What does the prefix cache gain on these agents' calls? Set dataset.path to replay spans of your own.
defaults:
  - override /dataset: otel

dataset:
  path: ${experiment_file:agent_spans.jsonl}

hydra:
  sweeper:
    params:
      engine.prefix_caching: false,true

baseline:
  engine.prefix_caching: false
