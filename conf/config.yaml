# The root config. docs/reference.md explains each key; `inferlab plugins` lists each plugin's options.
defaults:
  - inferlab_options  # the defaults of every key that belongs to no plugin, from their dataclasses
  - dataset: random
  - client: completions
  - engine: builtin
  - metric: [latency, throughput]
  - _self_
