# The plugins and metrics that `inferlab probe` uses, by name. Hydra does not read this file.

engine: remote
dataset: random  # makes the prompts, unless the point's own dataset can
chat_client: chat  # asks how many tokens the chat template has

# The ways to ask a server, in the order in which they are tried. The user's own overrides come after them.
ways_to_ask:
  - []
  - [client=chat]
  - [client=chat, request.ignore_eos=false]
  - [client=chat, request.ignore_eos=false, request.temperature=null, client.max_tokens_field=max_completion_tokens]

# A server that lists such a model is taken for a hosted API, even if it is a gateway on this machine.
hosted_models: (?i)(^|[/.])(gpt-[3-9]|chatgpt|o[1-9]($|-)|claude|gemini|grok|deepseek-(chat|reasoner)|mistral-\w+-latest)

# The series that tells the size of the KV cache, and the names under which a profile states its errors.
kv_cache_use: KV cache use
first_token: ttft_ms
each_token: tpot_ms
whole_answer: e2el_ms

# A result whose dataset has one of these options, and no later turns, had no prefix cached.
shares_no_prefix: {prefix_len: 0, label_hash_ids: null}

next_commands: |-
  Predict a load with no server, or find out how many replicas it needs:
    run engine=simulated engine.profile={folder}{client} {lengths} load.concurrency={users}
    run +experiment=plan {server} plan.profile={folder} {lengths} load.rate={rate} plan.limits.p99_ttft_ms={limit_ms} plan.usd_per_hour=2
measuring_command: |-
  Measure it with the load that you care about instead:
    run engine={engine} {server} {lengths} load.concurrency={users}
