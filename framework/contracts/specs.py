"""A plugin's optional members, read once into a typed spec. Nothing else probes a plugin."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from inferlab.contracts.engines import Handle, Launch
from inferlab.contracts.findings import Finding
from inferlab.contracts.protocols import Client, Dataset, PromptSource, Send
from inferlab.contracts.records import Record
from inferlab.contracts.requests import DatasetContext, Request, Session
from inferlab.contracts.run import Run
from inferlab.contracts.tokenizer import Tokenizer

Spec = TypeVar("Spec")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The members that may be options too. Any other option that is called like a member is only an option.
CONFIGURABLE = {"num_prompts", "url", "in_process", "headers", "batch_size", "samples", "headline", "better"}


def spec_of(plugin: Any, form: type[Spec]) -> Spec:
    """The members that the plugin has, and the form's defaults for the others."""
    spec: Any = form
    options = {option.name for option in fields(plugin)} if is_dataclass(plugin) else set()
    members = {member.name for member in fields(spec)} - (options - CONFIGURABLE)
    return form(**{name: getattr(plugin, name) for name in members if hasattr(plugin, name)})


@dataclass(frozen=True)
class DatasetSpec:
    requests: Callable[[DatasetContext], Iterable[Request | Session]]
    synthetic: bool = False  # true if it generates its prompts, which then depend on the tokenizer
    # A dataset that can make any number of prompts gives a copy of itself that makes so many. While its
    # `num_prompts` is None, the framework chooses the number that the load needs.
    with_num_prompts: Callable[[int], Dataset] | None = None
    num_prompts: int | None = None
    # Gives a copy whose prompts suit a server that speculates, or else itself. A sweep that has such a server
    # sends the copy to all its servers, and stores the copy's options.
    for_speculation: Callable[[], Dataset] | None = None
    source: Callable[[DatasetContext], PromptSource] | None = None  # makes the prompts of a probe
    check_run: Callable[[Run], Iterable[Finding]] | None = None  # adds to the verdict, if text was generated


@dataclass(frozen=True)
class EngineSpec:
    start: Callable[[Launch], AbstractContextManager[Handle]]
    serve: Callable[[str], None] | None = None  # serves a model in this process, for `inferlab serve`
    default_model: str = SMALL_MODEL  # empty: whichever model a running server has
    url: str | None = None  # of a server that is already running, if `start` only attaches to one
    # The installed packages that make up the engine. A resumed sweep goes by their versions, and need not
    # start the engine to ask for its own.
    version_packages: Sequence[str] = ()

    @property
    def attaches(self) -> bool:
        """Whether its server runs before and after the command, and so keeps its cache."""
        return self.url is not None


@dataclass(frozen=True)
class ClientSpec:
    connect: Callable[[Handle, int], AbstractAsyncContextManager[Send]]
    in_process: bool = False  # true asks for `Handle.engine` rather than `Handle.url`
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # for the server's other routes too
    # Turns a prompt into the form that is sent, off the clock.
    prepare: Callable[[Request, Tokenizer], Request] | None = None
    # For a protocol that has no `ignore_eos`: whether this server can be made to go on past EOS anyway.
    takes_ignore_eos: Callable[[Handle], bool] | None = None
    # Sees a whole load before it is sent, and gives the client that is to send it, or raises ConfigError.
    # Its last argument gives a request as it will be sent.
    for_load: Callable[[Handle, Sequence[Session], Callable[[Request], Request]], Client] | None = None
    converts_tools: bool = False  # true if tools are sent in another form, so that their tokens may differ
    # A client whose requests generate no text has the next three. It groups the dataset's requests into
    # its own, checks that the server did what was asked, and adds to each line of requests.jsonl.
    combine: Callable[[Sequence[Request]], Iterable[Request]] | None = None
    check: Callable[[Run], Iterable[Finding]] | None = None
    row: Callable[[Record], Mapping[str, Any]] | None = None
    batch_size: int = 1  # how many of the dataset's requests `combine` sends as one

    @property
    def generates(self) -> bool:
        return self.combine is None
