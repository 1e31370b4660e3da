"""The answers' shapes, read by the official openai package where it has a call for them."""

import json
from contextlib import closing

import openai
import pytest
from transformers import AutoTokenizer

from inferlab.engine import LLM, EngineOptions
from support.serving import CHAT, COMPLETIONS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package's view of completions

HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


@pytest.fixture(scope="module")
def reference(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def test_the_model_list_says_what_really_runs(client, tiny_model):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (tiny_model, 1024)
    assert [model.setup[name] for name in ("device", "dtype", "weights")] == ["cpu", "float32", "pretrained"]


def test_completions_are_numbered_prompt_by_prompt(client, tiny_model, reference):
    prompts = ["a b", "c d e"]
    answer = client.completions.create(
        model=tiny_model, prompt=prompts, n=2, **GREEDY, extra_body={"return_token_ids": True}
    )
    openai.types.Completion.model_validate(answer.to_dict())
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    for choice in answer.choices:
        assert choice.prompt_token_ids == reference.encode(prompts[choice.index // 2])
        assert choice.text == reference.decode(choice.token_ids, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (
        5,
        24,
        29,
    )


def test_a_streamed_completion_joins_to_the_whole_and_ends_with_usage(client, tiny_model):
    ask = {"model": tiny_model, "prompt": "a b", "echo": True, "logprobs": 2, **GREEDY}
    whole = client.completions.create(**ask)
    *chunks, last = client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    offsets = [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset]
    assert offsets == whole.choices[0].logprobs.text_offset
    assert (last.choices, last.usage, chunks[-1].usage) == ([], whole.usage, None)


def test_continuous_usage_counts_up_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(COMPLETIONS, {"prompt": "a b", "stream_options": options, **GREEDY})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6, 6]


def test_a_streamed_chat_adds_up_to_the_whole(client, tiny_model):
    ask = {"model": tiny_model, "messages": HELLO, "n": 2, "seed": 1, "max_completion_tokens": 6}
    ask |= {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**ask)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
    for streamed, choice in zip(state.current_completion_snapshot.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
        assert streamed.finish_reason == choice.finish_reason == "length"
        tokens = choice.logprobs.content
        assert [len(token.top_logprobs) for token in tokens] == [3] * 6
        spoken = b"".join(bytes(token.bytes) for token in tokens)
        assert spoken.decode(errors="replace") == choice.message.content


def test_errors_become_the_packages_own(client, tiny_model):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=tiny_model, prompt="a", top_p=2, stream=True)
    assert caught.value.param == "top_p"


def test_text_offsets_point_at_their_tokens(server, reference):
    body = {"prompt": "é ab<|im_end|> c", "echo": True, "logprobs": 0, "max_tokens": 2}
    body["logit_bias"] = {reference.encode(" ad")[0]: 100}
    (choice,) = server.ok(COMPLETIONS, body)["choices"]
    assert choice["text"] == "é ab<|im_end|> c ad ad"
    assert choice["logprobs"]["tokens"] == [
        r"bytes:\xc3",
        r"bytes:\xa9",
        " ab",
        "<|im_end|>",
        " c",
        " ad",
        " ad",
    ]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 4, 14, 16, 19]


def test_without_detokenizing_there_are_ids_and_no_text(server):
    body = {"messages": HELLO, "logprobs": True, **GREEDY}
    (plain,) = server.ok(CHAT, {**body, "return_token_ids": True})["choices"]
    (bare,) = server.ok(CHAT, {**body, "detokenize": False})["choices"]
    assert (bare["message"]["content"], bare["token_ids"]) == ("", plain["token_ids"])
    assert [token["token"] for token in bare["logprobs"]["content"]] == [
        f"token_id:{i}" for i in bare["token_ids"]
    ]


def test_tokenize_and_detokenize_agree_with_the_tokenizer(server, reference):
    ids = reference.encode("a café")
    assert server.ok("/tokenize", {"prompt": "a café"}) == {
        "count": len(ids),
        "max_model_len": 1024,
        "tokens": ids,
    }
    assert server.ok("/detokenize", {"tokens": ids}) == {"prompt": "a café"}
    chat = reference.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert server.ok("/tokenize", {"messages": HELLO})["tokens"] == chat


def test_a_prompt_wholly_in_the_prefix_cache_gives_the_same_answer_and_is_counted(server):
    body = {"prompt": list(range(100, 164)), **GREEDY}
    before = server.metrics()
    first, second = server.ok(COMPLETIONS, body), server.ok(COMPLETIONS, body)
    server.ok("/reset_prefix_cache", b"")
    third = server.ok(COMPLETIONS, body)
    gained = {name: value - before[name] for name, value in server.metrics().items()}

    assert first["choices"] == second["choices"] == third["choices"]
    # The last page is read again, for the logits of its last token.
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in (first, second, third)] == [
        0,
        48,
        0,
    ]
    counters = ("prompt_tokens_total", "prefix_cache_hits_total", "generation_tokens_total")
    assert [gained[name] for name in counters] == [192, 48, 18]
    assert gained["model_seconds_total"] > 0 < gained["detokenize_seconds_total"]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_best_of_may_repeat_n(server, route):
    assert (
        len(server.ok(route, {"prompt": "a", "messages": HELLO, "n": 2, "best_of": 2, **GREEDY})["choices"])
        == 2
    )


def test_an_answer_that_is_sent_in_blocks_is_what_python_gets(server, tiny_model):
    fields = {"prompt": [[5, 6], [7]], "n": 3, "seed": 0, "max_tokens": 40, "logprobs": 100, "echo": True}
    with closing(server.send(COMPLETIONS, fields)) as connection:
        response = connection.getresponse()
        assert response.headers["Transfer-Encoding"] == "chunked"
        choices = openai.types.Completion.construct(**json.load(response)).choices
    with LLM(tiny_model, EngineOptions(device="cpu", dtype="float32")) as llm:
        outputs = llm.generate(**fields)
    for choice, output in zip(choices, outputs, strict=True):
        assert (choice.index, choice.text) == (output.index, output.text)
        expected = [token.logprob for token in output.logprobs]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
