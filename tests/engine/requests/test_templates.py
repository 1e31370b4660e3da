"""Roles and tools on their way into a chat template, in the engine and in the client's count."""

import json

import pytest
from transformers import AutoTokenizer

import inferlab
from inferlab.contracts.specs import ClientSpec
from inferlab.engine import RequestError
from inferlab.measure.preparing import Preparer
from support.models import write_model
from support.scripted_core import scripted
from support.serving import CHAT, COMPLETIONS, serving

# Like Qwen's, it passes over a role that it does not name, and wants a call's arguments as an object.
TEMPLATE = (
    "{% for tool in tools or [] %}(may {{ tool.function.name }}){% endfor %}"
    "{% for m in messages if m.role in ROLES %}[{{ m.role }}]{{ '' + m.content }}"
    "{% if 'tool_calls' in m %}"
    "<{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}>"
    "{% endif %}{% endfor %}"
)
ROLES = ["system", "user", "assistant", "tool"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
BRIEF = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Add."}]


def model_with(folder, roles=ROLES, extra_tokens=(), template=None):
    tokenizer = AutoTokenizer.from_pretrained(write_model(folder, with_weights=False))
    tokenizer.chat_template = template or TEMPLATE.replace("ROLES", repr(roles))
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_developer_message_is_a_system_message_unless_the_template_knows_it(tmp_path, role):
    model = model_with(tmp_path, [*ROLES, role])
    with scripted(model) as (llm, _):
        ids = llm.tokenize(messages=BRIEF, tools=TOOLS)
        assert llm.detokenize(ids) == f"(may add)[{role}]Be brief.[user]Add."
    request = inferlab.Request(
        inferlab.Chat(BRIEF), 1, options=inferlab.RequestOptions(extra_body={"tools": TOOLS})
    )
    preparer = Preparer(ClientSpec(connect=None), inferlab.Tokenizer(model), True, True, None)
    assert preparer.expect(request).tokens == len(ids)


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"a":1}', '{"a": 1}'), ({"a": 1}, '{"a": 1}'), ("", "{}"), ("{cut", '"{cut"')]
)
def test_tools_and_a_history_of_calls_reach_the_template(tmp_path, arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "assistant", "content": "Two.", "tool_calls": None},
    ]
    with scripted(model := model_with(tmp_path)) as (llm, core), serving(llm) as server:
        core.script = [70]
        body = {"messages": messages, "tools": TOOLS, "tool_choice": "auto", "return_token_ids": True}
        ids = server.ok(CHAT, body)["prompt_token_ids"]
        assert llm.detokenize(ids) == f"(may add)[assistant]<{shown}>[tool]2[assistant]Two."
    assert inferlab.Tokenizer(model).encode_chat(messages, tools=TOOLS) == ids


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_a_turns_reasoning_reaches_the_template_under_both_names(tmp_path, name):
    template = (
        "{% for m in messages %}[{{ m.reasoning }}|{{ m.reasoning_content }}]{{ m.content }}{% endfor %}"
    )
    messages = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": None, name: "Hm."}]
    with scripted(model_with(tmp_path, template=template)) as (llm, _):
        assert llm.detokenize(llm.tokenize(messages=messages)) == "[|]Add.[Hm.|Hm.]"


def test_tools_are_refused_just_where_the_template_leaves_them_out(tmp_path):
    only_with_system = "{% if messages[0].role == 'system' %}{{ tools }}{% endif %}{{ messages[-1].content }}"
    with scripted(model_with(tmp_path / "some", template=only_with_system)) as (llm, _):
        assert "'add'" in llm.detokenize(llm.tokenize(messages=BRIEF, tools=TOOLS))
        with pytest.raises(RequestError, match=r"tools: .* no place"):
            llm.tokenize(messages=[{"role": "user", "content": "add"}], tools=TOOLS)

    named = {"default": "{{ messages[-1].content }}", "tool_use": "{{ tools | length }} tool"}
    with scripted(model_with(tmp_path / "named", template=named)) as (llm, _):
        assert llm.detokenize(llm.tokenize(messages=BRIEF, tools=TOOLS)) == "1 tool"
        assert llm.detokenize(llm.tokenize(messages=BRIEF)) == "Add."


def test_values_that_a_template_would_indent_to_gigabytes_are_refused(tmp_path):
    deep = json.loads("[" * 200 + "0," * 50_000 + "0" + "]" * 200)
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": json.dumps(deep)}}]}
    with scripted(model_with(tmp_path)) as (llm, _):
        for fields in (
            {"tools": [{"function": {"a": deep}}]},
            {"chat_template_kwargs": {"a": deep}},
            {"messages": [call]},
        ):
            with pytest.raises(RequestError, match="too deeply"):
                llm.tokenize(**{"messages": BRIEF} | fields)


@pytest.mark.parametrize("fields", [{}, {"truncate_prompt_tokens": 50}])
def test_text_with_a_token_that_the_model_lacks_is_refused(tmp_path, fields):
    chat = {"messages": [{"role": "user", "content": "a <new>"}]}
    with scripted(model_with(tmp_path, extra_tokens=["<new>"])) as (llm, _), serving(llm) as server:
        for route, body in [
            (COMPLETIONS, {"prompt": ["a", "a <new>"]}),
            (CHAT, chat),
            (CHAT, chat | {"truncation_strategy": "turns"}),
        ]:
            status, answer = server.call(route, body | fields)
            assert status == 400
            assert "'<new>'" in answer["error"]["message"] and "0 to 511" in answer["error"]["message"]


def test_text_is_read_only_so_far_however_long_the_tokenizers_tokens_are(tmp_path):
    with scripted(model_with(tmp_path, extra_tokens=["-" * 5000])) as (llm, _):
        assert len(llm.tokenize(prompt="-" * 10**6)) == 200
        with pytest.raises(RequestError, match="too many for the context"):
            llm.tokenize(prompt="🙂" * 300_000)
