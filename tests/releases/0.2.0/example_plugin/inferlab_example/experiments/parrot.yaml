# How does the parrot's latency grow with the length of what it repeats?
defaults:
  - override /dataset: counting
  - override /client: call
  - override /engine: parrot
  - override /metric: [latency, throughput, slowest]

hydra:
  sweeper:
    params:
      dataset.words: 4,16
