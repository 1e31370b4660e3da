"""Anthropic's /v1/messages and OpenAI's /v1/responses on a real socket. A word counts as a token."""

import asyncio
import json
from dataclasses import dataclass
from itertools import accumulate

from aiohttp import web

from support.scripted_server import ScriptedServer, stream

FIRST_S, GAP_S = 0.3, 0.02  # from the opening events to the first token, and between tokens
CALL_NAME, CALL_PIECES = "weather", ('{"city":', ' "Oslo"}')


@dataclass(frozen=True)
class Answer:
    """What the model says. Each piece is a token."""

    text: tuple = ("Hello", " there", " you")
    thoughts: tuple = ()  # as they are shown, perhaps as a summary
    reasoning_tokens: int = 0  # that were generated
    calls: bool = False
    ending: str | None = None  # in the protocol's own words

    @property
    def tokens(self):
        return len(self.text) + self.reasoning_tokens + self.calls * (1 + len(CALL_PIECES))


def named(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


class HostedApi(ScriptedServer):
    """`replies` answer the first requests in its place: each is a response, or the pieces of a stream."""

    def __init__(self, answer=None, *, owner=None, replies=(), **options):
        card = {"owned_by": owner} if owner else None
        super().__init__(elsewhere=self._route, card=card, **{"virtual_time": True, **options})
        self.answer, self.replies, self.usages = answer or Answer(), list(replies), []

    async def _route(self, request):
        if (request.method, request.path) != ("POST", self.path):
            return web.Response(status=404)
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        if self.replies:
            reply = self.replies.pop(0)
            return await stream(request, *reply) if isinstance(reply, tuple) else reply
        whole = self.whole(body)
        self.usages.append(whole["usage"])
        if not body.get("stream"):
            return web.json_response(whole)
        response, wait_s = await stream(request), FIRST_S
        for is_token, event in self.events(whole):
            if is_token:
                await asyncio.sleep(wait_s)
                wait_s = GAP_S
            await response.write(event)
        return response


class MessagesApi(HostedApi):
    """Its cache follows Anthropic's rules: it is written at marks, and read at or shortly before one."""

    path = "/v1/messages"
    LEAST_CACHED, LOOK_BACK = 256, 20  # tokens and blocks

    @web.middleware
    async def _authorize(self, request, handler):
        given = request.headers.getall("x-api-key", []), request.headers.getall("anthropic-version", [])
        if self.api_key and (given[0] != [self.api_key] or len(given[1]) != 1):
            error = {"type": "authentication_error", "message": "invalid x-api-key"}
            return web.json_response({"type": "error", "error": error}, status=401)
        return await handler(request)

    def whole(self, body):
        answer, content = self.answer, []
        if answer.reasoning_tokens:
            content.append({"type": "thinking", "thinking": "".join(answer.thoughts), "signature": "c2ln"})
        content.append({"type": "text", "text": "".join(answer.text)})
        if answer.calls:
            given = json.loads("".join(CALL_PIECES))
            content.append({"type": "tool_use", "id": "toolu_1", "name": CALL_NAME, "input": given})
        details = {"output_tokens_details": {"thinking_tokens": answer.reasoning_tokens}}
        usage = self._prompt_counts(body) | {"output_tokens": answer.tokens} | details
        ending = answer.ending or ("tool_use" if answer.calls else "end_turn")
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        return head | {"content": content, "stop_reason": ending, "stop_sequence": None, "usage": usage}

    def events(self, whole):
        counts = {name: count for name, count in whole["usage"].items() if "input" in name}
        begun = whole | {"content": [], "stop_reason": None, "usage": counts | {"output_tokens": 1}}
        yield False, named("message_start", message=begun) + named("ping")
        for index, block in enumerate(whole["content"]):
            empty, kind, key, pieces = {
                "thinking": ({"thinking": "", "signature": ""}, "thinking", "thinking", self.answer.thoughts),
                "text": ({"text": ""}, "text", "text", self.answer.text),
                "tool_use": ({"input": {}}, "input_json", "partial_json", ("", *CALL_PIECES)),
            }[block["type"]]
            yield "name" in block, named("content_block_start", index=index, content_block=block | empty)
            for piece in pieces:
                delta = {"type": f"{kind}_delta", key: piece}
                yield bool(piece), named("content_block_delta", index=index, delta=delta)
            if "signature" in block:
                delta = {"type": "signature_delta", "signature": block["signature"]}
                yield False, named("content_block_delta", index=index, delta=delta)
            yield False, named("content_block_stop", index=index)
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        usage = {name: count for name, count in whole["usage"].items() if name not in counts}
        yield False, named("message_delta", delta=ending, usage=usage) + named("message_stop")

    def _prompt_counts(self, body):
        blocks = [("tools", tool) for tool in body.get("tools", ())]
        for message in [{"role": "system", "content": body.get("system", [])}, *body["messages"]]:
            content = message["content"]
            listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
            blocks += [(message["role"], block) for block in listed]
        marks = [end for end, (_, block) in enumerate(blocks, 1) if "cache_control" in block]
        assert len(marks) <= 4
        assert all(block.get("text", "a").strip() for _, block in blocks)
        bare = [json.dumps([role, block | {"cache_control": None}], sort_keys=True) for role, block in blocks]
        sizes = [0, *accumulate(len(block.get("text", "a").split()) for _, block in blocks)]
        looked_at = (end for mark in marks for end in range(max(1, mark - self.LOOK_BACK), mark + 1))
        read = max((sizes[end] for end in looked_at if tuple(bare[:end]) in self.cache), default=0)
        kept = [end for end in marks if sizes[end] >= self.LEAST_CACHED]
        self.cache |= {tuple(bare[:end]) for end in kept}
        written = sizes[kept[-1]] - read if kept else 0
        return {
            "input_tokens": sizes[-1] - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }


class ResponsesApi(HostedApi):
    path = "/v1/responses"

    def whole(self, body):
        answer, output = self.answer, []
        if answer.reasoning_tokens:
            summary = [{"type": "summary_text", "text": "".join(answer.thoughts)}] * bool(answer.thoughts)
            output.append({"type": "reasoning", "id": "rs_1", "summary": summary})
        said = {"type": "output_text", "text": "".join(answer.text), "annotations": []}
        done = {"status": "completed"}
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "content": [said]} | done)
        if answer.calls:
            call = {"name": CALL_NAME, "arguments": "".join(CALL_PIECES)}
            output.append({"type": "function_call", "id": "fc_1", "call_id": "call_1"} | call | done)
        prompt = sum(len(str(item.get("content", "a")).split()) for item in body["input"])
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": prompt // 4, "cache_write_tokens": prompt // 2},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": prompt + answer.tokens,
        }
        ending = {"status": "incomplete", "incomplete_details": {"reason": answer.ending}}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"], "error": None}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return head | tools | {"output": output, "usage": usage} | (ending if answer.ending else done)

    def events(self, whole):
        for number, (is_token, kind, fields) in enumerate(self._steps(whole)):
            yield is_token, named(f"response.{kind}", sequence_number=number, **fields)

    def _steps(self, whole):
        begun = whole | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        yield False, "created", {"response": begun}
        yield False, "in_progress", {"response": begun}
        for index, item in enumerate(whole["output"]):
            empty, kind, pieces = {
                "reasoning": ({"summary": []}, "reasoning_summary_text", self.answer.thoughts),
                "message": ({"content": []}, "output_text", self.answer.text),
                "function_call": ({"arguments": ""}, "function_call_arguments", CALL_PIECES),
            }[item["type"]]
            place = {"item_id": item["id"], "output_index": index, "content_index": 0, "summary_index": 0}
            yield "name" in item, "output_item.added", {"output_index": index, "item": item | empty}
            if "content" in item:
                yield False, "content_part.added", place | {"part": item["content"][0] | {"text": ""}}
            for piece in pieces:
                yield True, f"{kind}.delta", place | {"delta": piece, "logprobs": []}
            yield False, "output_item.done", {"output_index": index, "item": item}
        yield False, whole["status"], {"response": whole}
