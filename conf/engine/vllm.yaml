# vLLM, from `vllm` on the PATH.
defaults: [command, _self_]
argv: [vllm, serve, "{model}", --host, 127.0.0.1, --port, "{port}"]
flags:
  dtype: auto
  max-model-len: null
  max-logprobs: 2048  # a beam search needs twice its width
  enable-prompt-tokens-details: true  # reports cached tokens
  generation-config: vllm  # or the model's own sampling defaults apply
env:
  VLLM_SERVER_DEV_MODE: 1  # offers /reset_prefix_cache
