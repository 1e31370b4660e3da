# The names that a plan needs, as the framework's code holds none of a plugin or a metric.

engine: simulated  # it predicts a fleet, from its options `profile` and `replicas`
price_keys: [plan.usd_per_hour, metric.cost.usd_per_hour]  # the first that is set holds

# For messages.
example_limit: p99_ttft_ms=800
example_trace: dataset=azure dataset.path=FILE
