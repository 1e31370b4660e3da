# What does turning ids into text cost, with no HTTP in the way?
defaults:
  - override /client: direct
  - override /metric: [latency, throughput, server]

dataset:
  num_prompts: 8
  input_len: 32
  output_len: 32
load:
  concurrency: 8
  window: all  # one batch, measured whole

cases:
  text: {request.detokenize: true}
  ids: {request.detokenize: false}
  text_logprobs: {request.detokenize: true, request.logprobs: 20}
  ids_logprobs: {request.detokenize: false, request.logprobs: 20}
  beams: {request.beam_width: 20, request.detokenize_candidates: false}
  beams_candidates: {request.beam_width: 20, request.detokenize_candidates: true}

columns: [server_detokenize_s]
