# Azure's LLM inference traces: CSV with dates, and no hashes.
defaults: [timed_trace, _self_]
label_timestamp: TIMESTAMP
label_input_length: ContextTokens
label_output_length: GeneratedTokens
label_hash_ids: null
