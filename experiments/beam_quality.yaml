# Which beam width should we ship? A shop's search must have the right product among its first ten.
# The questions and the products are synthetic and model-labelled.
defaults:
  - override /dataset: prompts
  - override /metric: [latency, throughput, quality, cost]

dataset:
  path: ${experiment_file:shop_questions.jsonl}
  template: "Customer: I need something to {need}.\nShop assistant: Then you should buy our"
  reference_column: product
  output_len: 8
request:
  choices_path: ${experiment_file:shop_products.json}
  ignore_eos: true    # an item ends with its last token
  length_penalty: 0   # rank by the probability of the whole item
  stream: false
metric:
  cost:
    usd_per_hour: 0.10  # put your machine's price here
repeats: 3

hydra:
  sweeper:
    params:
      request.beam_width: 1,2,4,10,32

columns: [exact_match]
pick:
  lowest: usd_per_1k_requests
  at_least:
    recall_at_10: 0.55
