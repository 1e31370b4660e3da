# SGLang, from the `python3` on the PATH.
defaults: [command, _self_]
argv: [python3, -m, sglang.launch_server, --model-path, "{model}", --host, 127.0.0.1, --port, "{port}"]
flags:
  dtype: auto
  enable-cache-report: true  # reports cached tokens
  enable-metrics: true
  sampling-defaults: openai  # or the model's own sampling defaults apply
