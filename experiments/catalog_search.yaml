# What does width cost in generative recommendation? A user's history goes in, and the best items of a catalog
# come out, as ids of three tokens. The shape is that of NVIDIA's recsys-examples; the catalog is synthetic.
defaults:
  - override /metric: [latency, throughput, efficiency]

engine:
  catalogs:
    items: random:1000000x3  # or your own file
dataset:
  num_prompts: 8
  input_len: 1000
  output_len: 3
request:
  catalog: items
  ignore_eos: true
  length_penalty: 0
load:
  concurrency: 1
  warmups: 1

hydra:
  sweeper:
    params:
      request.beam_width: 32,64,128,256,512,1000

baseline:
  request.beam_width: 32
