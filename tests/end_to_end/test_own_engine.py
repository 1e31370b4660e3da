"""The client against inferlab's own server, where they must agree on every token."""

from inferlab import Request
from inferlab.engine import LLM, EngineOptions
from inferlab.plugins import ChatClient, RandomDataset
from support.measuring import reasons, run
from support.models import SMOLLM, write_llama2_tokenizer, write_model
from support.serving import serving

ON_CPU = EngineOptions(device="cpu", dtype="float32", cache_gb=0.1)


class Parrots:
    def requests(self, context):
        return [Request("🦜" * 6, 10, prefers_ignore_eos=True)]


def test_tokens_that_are_parts_of_a_character_are_each_timed():
    with LLM(SMOLLM, ON_CPU) as llm, serving(llm) as server:
        (choice,) = run(server, Parrots()).records[0].choices
    assert len(choice.text) < len(choice.chunk_times_s) == 10


def test_a_llama_2_tokenizer_gives_the_client_the_servers_count(tmp_path):
    write_llama2_tokenizer(model := write_model(tmp_path))
    with LLM(model, ON_CPU) as llm, serving(llm) as server:
        measured = run(server, RandomDataset(4, 40, 2), ChatClient())
    assert reasons(measured) == set()
    assert all(record.prompt_tokens == record.expected_prompt_tokens for record in measured.records)
