"""What is planned and refused while the model's tokenizer is not known, or cannot be had."""

import json
import shutil
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from inferlab import Chat, ConfigError, Handle, Request, Tokenizer
from inferlab.contracts import tokenizer as loading
from inferlab.contracts.options import LoadOptions
from inferlab.measure.dry_run import check
from inferlab.measure.planning import build_workload
from inferlab.measure.point import Point
from inferlab.measure.stand_in import WORDS, StandInTokenizer
from inferlab.plugins import (
    Builtin,
    ChatClient,
    CompletionsClient,
    EmbeddingsClient,
    RandomDataset,
    RemoteEngine,
)
from support.measuring import Ids, Words, notes, reasons, run
from support.models import SMOLLM
from support.scripted_server import DONE, ScriptedServer, stream, text

PRIVATE = "a private model"  # no hub allows such a name, so none is asked
REMOTE = RemoteEngine("http://127.0.0.1:1")  # never contacted


@dataclass(frozen=True)
class CountsFirst:
    """Uses the tokenizer before it looks at its file."""

    path: str

    def requests(self, context):
        ids = context.tokenizer.encode("one two three")
        if not Path(self.path).is_file():
            raise ConfigError(f"{self.path} is no file")
        yield Request(ids, 1)


@dataclass(frozen=True)
class NeedsTemplate:
    def requests(self, context):
        if not context.tokenizer.has_chat_template:
            raise ConfigError("this dataset needs a chat template")
        yield Request(Chat([{"role": "user", "content": "hello"}]), 1)


@dataclass(frozen=True)
class IdsWithAnswer:
    """Has the model's own ids, and needs a tokenizer only for the length of an answer."""

    def requests(self, context):
        yield Request([5, 6, 7], len(context.tokenizer.encode("one two")))


@pytest.fixture
def needs_transformers(monkeypatch, tiny_model, tmp_path):
    """A model whose tokenizer is on disk, in an environment that cannot read it."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    return str(folder)


def point(dataset, engine=REMOTE, client=None, **fields):
    return Point(dataset, client or CompletionsClient(), engine, {}, **fields)


@given(st.text())
def test_any_text_comes_back_from_its_ids(sample):
    tokenizer = StandInTokenizer()
    ids = tokenizer.encode(sample)
    assert tokenizer.decode(ids) == sample
    assert all(0 <= id_ < 2**31 for id_ in ids)


@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
@pytest.mark.model
def test_each_of_its_words_is_one_token_of_a_real_model(name):
    assert len(AutoTokenizer.from_pretrained(name).encode("".join(WORDS))) == len(set(WORDS))


def test_a_dry_run_of_good_input_loads_no_tokenizer(monkeypatch, tiny_model):
    monkeypatch.setattr(Tokenizer, "_folder", property(lambda self: pytest.fail("it was loaded")))
    check(point(RandomDataset(), Builtin(), ChatClient(), model=tiny_model))
    check(point(CountsFirst(__file__), Builtin(), model=tiny_model))


def test_bad_input_that_shows_after_the_tokenizer_is_refused_with_no_engine(tiny_model):
    with pytest.raises(ConfigError, match="nowhere is no file"):
        check(point(CountsFirst("nowhere"), Builtin(), model=tiny_model))
    with pytest.raises(ConfigError, match="arrival times"):
        check(point(RandomDataset(), Builtin(), model=tiny_model, load=LoadOptions(self_timed=True)))


def test_a_dry_run_refuses_nothing_for_what_only_the_stand_in_lacks(tiny_model):
    for model in (tiny_model, PRIVATE, None):
        check(point(NeedsTemplate(), model=model))


@pytest.mark.parametrize("client", [CompletionsClient(), ChatClient()])
def test_sessions_go_on_as_text(client):
    with ScriptedServer(model=PRIVATE) as server:
        measured = run(server, RandomDataset(2, 20, 3, turns=2), client)
    assert reasons(measured) == set()
    assert sorted(record.prompt_tokens for record in measured.records) == [20, 20, 43, 43]
    assert "Set tokenizer=" in notes(measured)


def test_warm_ups_and_other_workers_send_words_too_and_the_prefix_stays_shared():
    with ScriptedServer(model=PRIVATE) as server:
        run(server, RandomDataset(4, 20, 2, prefix_len=32), warmups=1, workers=2)
    warmup, *prompts = (body["prompt"].split() for body in server.bodies)
    assert {len(prompt) for prompt in (warmup, *prompts)} == {52}
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 1
    assert len({tuple(prompt[32:]) for prompt in prompts}) == 4
    assert warmup[:16] != prompts[0][:16]


def test_a_datasets_own_ids_are_sent_as_they_are():
    with ScriptedServer(model=PRIVATE) as server:
        run(server, Ids(input_len=3))
    assert server.bodies[0]["prompt"] == [0, 1, 2]


def test_a_datasets_own_ids_are_not_turned_into_words_beside_a_stand_in():
    with ScriptedServer(model=PRIVATE) as server:
        measured = run(server, IdsWithAnswer())
    assert (server.bodies[0]["prompt"], server.bodies[0]["max_tokens"]) == ([5, 6, 7], 2)
    assert "lengths were planned with a word for each token" in notes(measured)


@pytest.mark.parametrize(("dataset", "prompt"), [(Ids(input_len=3), [0, 1, 2]), (Words(), "0 " * 40)])
def test_without_transformers_a_files_prompts_go_unchanged(needs_transformers, dataset, prompt):
    with ScriptedServer(model=needs_transformers) as server:
        measured = run(server, dataset)
    assert server.bodies[0]["prompt"] == prompt
    assert "pip install transformers" in notes(measured)
    assert "a word for each token" not in notes(measured)


def test_a_named_tokenizer_that_needs_transformers_says_how_to_get_it(needs_transformers):
    with pytest.raises(ConfigError, match="pip install transformers") as refusal:
        check(point(RandomDataset(), tokenizer=needs_transformers))
    assert "Set tokenizer=" not in str(refusal.value)


def test_a_slow_hub_is_named_as_the_cause_and_is_waited_for_if_the_tokenizer_is_set(monkeypatch, tiny_model):
    name, over = "a model on a slow hub", threading.Event()
    monkeypatch.setattr(loading, "HUB_PATIENCE_S", 0.01)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *file: over.wait())
    monkeypatch.setattr(loading, "_download", lambda name: Path(tiny_model))
    said = []
    build_workload(point(RandomDataset()), Handle(name), note=said.append)
    over.set()
    assert "the hub did not answer within 0.01 s" in said[0]
    assert (
        build_workload(point(RandomDataset(), tokenizer=name), Handle(name)).preparer.tokenizer.name == name
    )


def test_the_repeats_of_a_sweep_keep_to_words_once_a_download_has_failed(monkeypatch, tiny_model):
    name, downloads = "a model on a flaky hub", [Path(tiny_model), OSError()]

    def download(name):
        if isinstance(got := downloads.pop(), OSError):
            raise got
        return got

    monkeypatch.setattr(loading, "_hub_has", lambda *asked: True)
    monkeypatch.setattr(loading, "_download", download)
    repeats = [build_workload(point(RandomDataset()), Handle(name)) for _ in range(2)]
    assert [type(each.preparer.tokenizer) for each in repeats] == [StandInTokenizer] * 2


def test_a_server_that_cuts_prompts_in_silence_is_still_caught():
    async def cut(request, body):
        body["prompt"] = body["prompt"][:200]

    with ScriptedServer(model=PRIVATE, script=cut) as server:
        assert reasons(run(server, RandomDataset(2, 512, 2))) == {"prompt_drift"}


def test_tokens_are_never_counted_in_words():
    async def without_usage(request, body):
        return await stream(request, text(" one two three", "stop"), DONE)

    with ScriptedServer(model=PRIVATE, script=without_usage) as server:
        measured = run(server, RandomDataset(2, 20, 8), request={"ignore_eos": False})
    assert not {"total_input_tokens", "total_output_tokens", "output_throughput"} & measured.metrics.keys()
    assert "could not be counted" in notes(measured)


@pytest.mark.parametrize(
    ("refused", "pid"),
    [
        (point(RandomDataset(), tokenizer=PRIVATE), None),
        (point(RandomDataset()), 1),
        (point(RandomDataset(), client=EmbeddingsClient(prompt_as="ids")), None),
    ],
)
def test_a_tokenizer_that_is_named_or_needed_is_not_replaced(refused, pid):
    with pytest.raises(ConfigError, match=f"'{PRIVATE}' cannot be loaded"):
        build_workload(refused, Handle(PRIVATE, pid=pid))
