"""Answers questions about LLM serving, fast and truthfully."""

from inferlab.contracts import Client, Dataset, Engine, Metric, Send
from inferlab.errors import ConfigError, EngineError
from inferlab.hookspecs import hookimpl
from inferlab.notebook import load_results, run_experiment
from inferlab.options import RequestOptions
from inferlab.records import (
    DEFAULT_MODEL,
    Chat,
    Choice,
    DatasetContext,
    Handle,
    Launch,
    Record,
    Request,
    Run,
)
from inferlab.tokenizer import Tokenizer

__all__ = [
    "DEFAULT_MODEL",
    "Chat",
    "Choice",
    "Client",
    "ConfigError",
    "Dataset",
    "DatasetContext",
    "Engine",
    "EngineError",
    "Handle",
    "Launch",
    "Metric",
    "Record",
    "Request",
    "RequestOptions",
    "Run",
    "Send",
    "Tokenizer",
    "hookimpl",
    "load_results",
    "run_experiment",
]
