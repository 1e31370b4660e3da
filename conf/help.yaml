# What the commands' help and errors say of particular plugins and metrics. Hydra does not read this file.

# The examples of `run --help`.
examples: |
  run +experiment=beam_sweep                 a packaged experiment, or ./experiments/NAME.yaml
  run -m request.beam_width=4,20 repeats=3   a grid
  run engine=remote engine.url=http://127.0.0.1:8000 dataset=prompts dataset.path=prompts.txt
  run +experiment=beam_quality pick.at_least.recall_at_10=0.4
  run +experiment=beam_sweep output_dir=DIR  resume the sweep in DIR

# What to write in place of a flag of `vllm bench serve` whose key has another name.
flags:
  base_url: engine=remote engine.url=URL
  url: engine=remote engine.url=URL
  host: engine=remote engine.url=URL
  port: engine=remote engine.url=URL
  backend: client=NAME
  endpoint: client=NAME
  dataset_name: dataset=NAME
  dataset_path: dataset=prompts dataset.path=FILE
  experiment: +experiment=NAME
  request_rate: load.rate=VALUE
  max_concurrency: load.concurrency=VALUE
  num_warmups: load.warmups=VALUE
  use_beam_search: request.beam_width=VALUE
  result_dir: output_dir=DIR

# That tool puts a dataset's name before its options, as in --random-input-len.
flag_prefix: random_
