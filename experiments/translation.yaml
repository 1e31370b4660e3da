# Which beam width is worth its cost? It picks the cheapest whose BLEU cannot be told from the best.
# The 100 pairs of English and German are made up and model-labelled.
defaults:
  - override /dataset: parallel
  - override /metric: [latency, throughput, translation, cost]

model: google-t5/t5-small
dataset:
  source_path: ${experiment_file:translation.en.txt}
  reference_path: ${experiment_file:translation.de.txt}
  template: "translate English to German: {source}"
request:
  beams_returned: 1
  stream: false  # as a beam search is never streamed
load:
  concurrency: 8
metric:
  cost:
    usd_per_hour: 0.10  # put your machine's price here
repeats: 3

hydra:
  sweeper:
    params:
      request.beam_width: 1,2,4,8

baseline:
  request.beam_width: 1
columns: [corpus_chrf]
pick:
  lowest: usd_per_1k_requests
  as_good_as_best: corpus_bleu
