# What do 8-bit weights and a 16-bit KV cache cost in quality on a CPU, and what do they gain in speed?
# The questions are synthetic. An answer agrees if all of its tokens are those of float32.
defaults:
  - override /dataset: prompts
  - override /metric: [latency, throughput, quality]

dataset:
  path: ${experiment_file:shop_questions.jsonl}
  template: "Customer: I need something to {need}.\nShop assistant: Then you should buy our"
  output_len: 8
request:
  temperature: 0
  ignore_eos: true
engine:
  device: cpu
  dtype: float32
repeats: 3

hydra:
  sweeper:
    params:
      engine.quantization: none,int8
      engine.cache_dtype: auto,float16

baseline:
  engine.quantization: none
  engine.cache_dtype: auto

pick:
  highest: output_throughput
  at_least:
    agreement: 0.8
