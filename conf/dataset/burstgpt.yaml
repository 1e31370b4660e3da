# BurstGPT's traces: CSV with seconds, and no hashes. Its failed requests have 0 tokens, and are left out.
defaults: [timed_trace, _self_]
label_timestamp: Timestamp
label_input_length: Request tokens
label_output_length: Response tokens
label_hash_ids: null
sec_multiplier: 1
