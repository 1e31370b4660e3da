# What a stored result records, and how earlier releases stored theirs. A resumed sweep goes by this.

# The packages whose versions every result records, besides those that its engine names.
packages: [inferlab, torch, triton, transformers, tokenizers, aiohttp]

# Keys that some release lacked, with their defaults, under the plugin that has gained them.
# A key at this value stays out of a point's digest, so that the release's sweeps still resume.
later_keys:
  any:
    load.retries: 0
    load.max_error_share: 0
    load.think_time_s: null
    load.routing: round_robin
    request.beams_returned: null
    request.choices_path: null
    request.catalog: null
  dataset=prompts:
    dataset.template: null
    dataset.overflow: error
    dataset.sessions: false
    dataset.history: live
    dataset.system: null
    dataset.reference_column: null
    dataset.shuffle: false
    dataset.label_session_id: session_id
  dataset=weka:
    dataset.text: ids
    dataset.max_delay_s: null  # no pause was capped, so today's default is another load
  dataset=random:
    dataset.text: ids
    dataset.turns: 1
    dataset.images: 0
    dataset.image_size: 512
  dataset=timed_trace:
    dataset.text: ids
    dataset.label_session_id: session_id
    dataset.history: auto
  client=completions: &openai_client
    client.max_tokens_field: max_tokens
  client=chat: *openai_client
  engine=builtin: &own_server
    engine.replicas: 1
    engine.router.argv: []
    engine.router.url: null
    engine.router.startup_timeout_s: 120
    engine.catalogs: {}
    engine.quantization: none
    engine.cache_dtype: auto
    engine.allowed_origins: []
    engine.allowed_hosts: []
  engine=transformers: *own_server
  engine=remote: &foreign_server
    engine.router.argv: []
    engine.router.url: null
    engine.router.startup_timeout_s: 120
    engine.max_model_len: null
    engine.cache: auto
  engine=command:
    <<: *foreign_server
    engine.replicas: 1
  metric=cost:
    metric.cost.usd_per_million_cache_write: null

# Releases before 0.3.0 differed from today in these three ways.
servers_with_another_context: [sglang]  # they stored the listed length, with the tokens that cannot be used
metrics_with_other_rules: [quality]  # they marked answers otherwise
clients_with_other_chats: [completions, sglang]  # they made a chat into text otherwise
