defaults:
  - override /dataset: prompts
  - override /metric: [latency, throughput, quality, cost]

repeats: 2
dataset:
  path: questions.jsonl
  reference_column: answer
  output_len: 4
request:
  choices_path: cities.json
  ignore_eos: true
engine:
  quantization: int8
metric:
  cost:
    usd_per_hour: 0.10
hydra:
  sweeper:
    params:
      request.beam_width: 1,2
baseline:
  request.beam_width: 1
pick:
  lowest: usd_per_1k_requests
  at_least:
    exact_match: 0.5
