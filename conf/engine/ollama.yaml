# @package _global_
# An Ollama that is already running. Set model= if it has several.
defaults:
  - remote@engine
  - override /client: chat
  - _self_
engine:
  url: http://127.0.0.1:11434
request:
  ignore_eos: false  # it has no such field
