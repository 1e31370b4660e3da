# What the framework assumes of metrics by their names. All else is in each plugin's MetricSpecs.

# Where a spec does not say, the end of a metric's name gives its unit, and these patterns the rest.
unit_of_suffix: {ms: ms, s: s, mb: MB, gb: GB, j: J, w: W}
better:
  higher: throughput|goodput|efficiency|_per_s$|hit_share|busy_share
  lower: _(ms|s|mb|gb)$|joules|preemptions
needs_capacity: {throughput: _throughput$}

# The metrics that summaries use where the user names none.
latency: mean_e2el_ms  # the speed-up and the fastest point go by it
token_time: mean_tpot_ms
request_rate: request_throughput
token_rate: output_throughput
request_cost: usd_per_1k_requests
tails: [p99_e2el_ms, p99_ttft_ms]  # `compare` shows them beside the table's metrics
gated: [mean_e2el_ms, mean_ttft_ms, output_throughput]  # by a bare `--fail-if-worse PERCENT`

# The metrics that summaries take their counts from.
completed_requests: completed
measured_requests: window_requests
completed_sessions: sessions_completed
input_tokens: total_input_tokens

# A title and a unit for the columns and axes that are no plugin's metric.
labels:
  tokens_per_s_per_user: [speed for each user, tokens/s]
  prompt_tokens: [prompt length, tokens]
  load.rate: [arrival rate, per s]
  load.concurrency: [concurrency, at once]
  dataset.input_len: [prompt length, tokens]
  dataset.output_len: [output length, tokens]
  dataset.num_prompts: [prompts, ""]
  request.n: [samples for each prompt, ""]
  request.truncate_prompt_tokens: [prompt limit, tokens]

# Releases before 0.3.0 stored no fingerprints of prompts, so agreement goes by which dataset made them.
synthetic_before_0_3: [random, timed_trace, weka]
