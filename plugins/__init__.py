"""The built-in plugins, which register as any other package's do."""

from inferlab import hookimpl
from inferlab.plugins.clients.direct import Direct
from inferlab.plugins.clients.messages import MessagesClient
from inferlab.plugins.clients.openai import ChatClient, CompletionsClient
from inferlab.plugins.clients.pooling import EmbeddingsClient, RerankClient
from inferlab.plugins.clients.responses import ResponsesClient
from inferlab.plugins.clients.sglang import SglangClient
from inferlab.plugins.datasets.otel import OtelDataset
from inferlab.plugins.datasets.parallel import ParallelDataset
from inferlab.plugins.datasets.prompts import PromptsDataset
from inferlab.plugins.datasets.random import RandomDataset
from inferlab.plugins.datasets.timed_trace import TimedTraceDataset
from inferlab.plugins.datasets.weka import WekaDataset
from inferlab.plugins.engines.builtin import Builtin, Transformers
from inferlab.plugins.engines.command import CommandEngine
from inferlab.plugins.engines.remote import RemoteEngine
from inferlab.plugins.engines.simulated.engine import SimulatedEngine
from inferlab.plugins.metrics.cost import Cost
from inferlab.plugins.metrics.efficiency import Efficiency
from inferlab.plugins.metrics.fidelity.metric import Fidelity
from inferlab.plugins.metrics.gauges import Gauges
from inferlab.plugins.metrics.goodput import Goodput
from inferlab.plugins.metrics.latency import Latency
from inferlab.plugins.metrics.quality import Quality
from inferlab.plugins.metrics.replicas import Replicas
from inferlab.plugins.metrics.resources import Resources
from inferlab.plugins.metrics.server import Server
from inferlab.plugins.metrics.sessions import Sessions
from inferlab.plugins.metrics.throughput import Throughput
from inferlab.plugins.metrics.translation import Translation
from inferlab.plugins.metrics.validity import Validity


@hookimpl
def inferlab_datasets() -> dict[str, type]:
    return {
        "random": RandomDataset,
        "prompts": PromptsDataset,
        "parallel": ParallelDataset,
        "timed_trace": TimedTraceDataset,
        "weka": WekaDataset,
        "otel": OtelDataset,
    }


@hookimpl
def inferlab_clients() -> dict[str, type]:
    return {
        "completions": CompletionsClient,
        "chat": ChatClient,
        "messages": MessagesClient,
        "responses": ResponsesClient,
        "direct": Direct,
        "sglang": SglangClient,
        "embeddings": EmbeddingsClient,
        "rerank": RerankClient,
    }


@hookimpl
def inferlab_engines() -> dict[str, type]:
    return {
        "builtin": Builtin,
        "transformers": Transformers,
        "remote": RemoteEngine,
        "command": CommandEngine,
        "simulated": SimulatedEngine,
    }


@hookimpl
def inferlab_metrics() -> dict[str, type]:
    return {
        "latency": Latency,
        "throughput": Throughput,
        "goodput": Goodput,
        "quality": Quality,
        "translation": Translation,
        "fidelity": Fidelity,
        "validity": Validity,
        "cost": Cost,
        "sessions": Sessions,
        "replicas": Replicas,
        "resources": Resources,
        "server": Server,
        "gauges": Gauges,
        "efficiency": Efficiency,
    }
