# @package _global_
# OpenAI's API, or another hosted one through engine.url and engine.api_key_env. Set model=.
defaults:
  - remote@engine
  - override /client: chat
  - _self_
engine:
  url: https://api.openai.com/v1
  api_key_env: OPENAI_API_KEY
client:
  max_tokens_field: max_completion_tokens
request:
  temperature: null  # reasoning models take only their default
  ignore_eos: false  # it has no such field
