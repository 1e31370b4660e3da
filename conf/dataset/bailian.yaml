# Alibaba Bailian's traces: seconds, and a hash for each 16 tokens.
defaults: [timed_trace, _self_]
chunk_hash_size: 16
sec_multiplier: 1
