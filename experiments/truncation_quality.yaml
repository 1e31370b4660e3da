# What does each way of cutting a long conversation lose? Each one ends by asking for a fact from its
# system prompt, its first turn or its last. The conversations are synthetic and model-labelled.
defaults:
  - override /dataset: prompts
  - override /client: chat
  - override /metric: [latency, throughput, quality]

dataset:
  path: ${experiment_file:remembered_facts.jsonl}
  reference_column: fact
  output_len: 16

cases:
  uncut: {}
  left: {request.truncate_prompt_tokens: 128, request.truncation_side: left}
  right: {request.truncate_prompt_tokens: 128, request.truncation_side: right}
  turns: {request.truncate_prompt_tokens: 128, request.truncation_strategy: turns}

baseline:
  case: uncut
columns: [agreement]
pick:
  highest: contains
  at_most:
    total_input_tokens: 4608  # 128 for each of the 36 conversations
