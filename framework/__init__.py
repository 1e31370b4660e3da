"""Answers questions about LLM serving, fast and truthfully."""

from inferlab.contracts.audits import Audit, Listing, Progress, Target
from inferlab.contracts.clock import Clock
from inferlab.contracts.declarations import InputFile, Secret
from inferlab.contracts.engines import Handle, Launch
from inferlab.contracts.errors import ConfigError, EngineError
from inferlab.contracts.findings import Finding
from inferlab.contracts.hookspecs import hookimpl
from inferlab.contracts.metrics import CorpusScore, MetricSpec, Series
from inferlab.contracts.options import RequestOptions
from inferlab.contracts.protocols import Client, Dataset, Engine, Metric, Send
from inferlab.contracts.records import Choice, Record, TokenLogprobs, ToolCall
from inferlab.contracts.requests import Chat, DatasetContext, Request, Session
from inferlab.contracts.run import Run
from inferlab.contracts.simulations import Simulation, Tokenized
from inferlab.contracts.tokenizer import Tokenizer
from inferlab.notebook import load_results, run_experiment

__all__ = [
    "Audit",
    "Chat",
    "Choice",
    "Client",
    "Clock",
    "ConfigError",
    "CorpusScore",
    "Dataset",
    "DatasetContext",
    "Engine",
    "EngineError",
    "Finding",
    "Handle",
    "InputFile",
    "Launch",
    "Listing",
    "Metric",
    "MetricSpec",
    "Progress",
    "Record",
    "Request",
    "RequestOptions",
    "Run",
    "Secret",
    "Send",
    "Series",
    "Session",
    "Simulation",
    "Target",
    "TokenLogprobs",
    "Tokenized",
    "Tokenizer",
    "ToolCall",
    "hookimpl",
    "load_results",
    "run_experiment",
]
