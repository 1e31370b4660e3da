# @package _global_
# Anthropic's API, or another that speaks its protocol through engine.url and engine.api_key_env. Set model=.
defaults:
  - remote@engine
  - override /client: messages
  - _self_
engine:
  url: https://api.anthropic.com/v1
  api_key_env: ANTHROPIC_API_KEY
request:
  temperature: null  # its newer models refuse the field
