# Which precision is the fastest on a CPU that is still the same model? The questions are synthetic.
# The reference is the model in float32. An answer agrees only if all of its tokens are those of float32.
defaults:
  - override /dataset: prompts
  - override /client: chat
  - override /metric: [latency, throughput, quality, fidelity]

dataset:
  path: ${experiment_file:shop_questions.jsonl}
  template: "I need something to {need}. What should I buy, and why?"
  num_prompts: 64
  output_len: 64  # the judgement needs about 4,000 tokens in all
request:
  temperature: 0
  ignore_eos: true
load:
  concurrency: 8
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
    same_model: 1
