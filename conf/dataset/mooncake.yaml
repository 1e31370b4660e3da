# Mooncake's traces: milliseconds, and a hash for each 512 tokens. These are timed_trace's own defaults.
defaults: [timed_trace, _self_]
