# llama.cpp, from `llama-server` on the PATH. Set model= to a GGUF file and tokenizer= to its hub name.
defaults: [command, _self_]
argv: [llama-server, --model, "{model}", --host, 127.0.0.1, --port, "{port}"]
flags:
  ctx-size: null
  parallel: null
  metrics: true
