# Does the server get the intended prompt lengths? It does if prompts are sent as token ids. It does not if they
# are simply decoded to text, and that point is marked invalid with prompt_drift.
# The four rows are from Mooncake's conversation trace (Qin et al., FAST 2025; Apache-2.0).
defaults:
  - override /dataset: mooncake

dataset:
  path: ${experiment_file:four_mooncake_rows.jsonl}
  output_len: 4
load:
  warmups: 0

hydra:
  sweeper:
    params:
      client.prompt_as: ids,decoded
