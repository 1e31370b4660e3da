"""A real model behind a server that shows only text, and that may do other than it is asked."""

from aiohttp import web

from support.scripted_server import DONE, ScriptedServer, event, usage

FOLLOWED = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "stop", "ignore_eos", "min_tokens")


def impostor(llm, name, alter=lambda fields: fields, **options):
    """It lists `name`. `alter` gets the fields for `llm`, with the prompt as ids, and gives those that run.

    The count of the prompt's tokens is always that of the prompt as it was sent.
    """

    async def answer(request, body):
        is_chat, prompt = "messages" in body, body.get("prompt")
        ids = (
            prompt if isinstance(prompt, list) else llm.tokenize(prompt=prompt, messages=body.get("messages"))
        )
        fields = {name: body[name] for name in FOLLOWED if name in body} | {"prompt": ids}
        deltas = [delta async for delta in llm.stream(**alter(fields))]
        counts = usage(len(ids), sum(len(delta.token_ids) for delta in deltas))

        def choices(text, finish_reason, key):
            content = {key: {"content": text}} if is_chat else {"text": text}
            return [{"index": 0, "finish_reason": finish_reason, **content}]

        if not body.get("stream"):
            whole = choices("".join(delta.text for delta in deltas), deltas[-1].finish_reason, "message")
            return web.json_response({"choices": whole, "usage": counts})
        events = [event({"choices": choices(each.text, each.finish_reason, "delta")}) for each in deltas]
        events += [event({"choices": [], "usage": counts}), DONE]
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    return ScriptedServer(script=answer, model=name, **options)


def drops_half(fields):
    return fields | {"prompt": fields["prompt"][len(fields["prompt"]) // 2 :]}


def samples_at(temperature):
    return lambda fields: fields | {"temperature": temperature}
