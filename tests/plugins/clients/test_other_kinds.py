"""Embeddings, reranking and images, against scripted servers that count with a real tokenizer."""

import base64
import io
import json

import pandas
import pytest
from aiohttp import web
from PIL import Image
from transformers import AutoTokenizer

from inferlab import ConfigError
from inferlab.plugins import ChatClient, EmbeddingsClient, PromptsDataset, RandomDataset, RerankClient
from support.measuring import notes, reasons, run
from support.scripted_server import ScriptedServer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def encoder(*, limit=512, missing=0, **options):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    async def answer(request, body):
        if "query" in body:
            encoded = [tokenizer.encode(body["query"], document) for document in body["documents"]]
            results = {"results": [{"relevance_score": 0.0} for _ in encoded[missing:]]}
        else:
            encoded = [tokenizer.encode(one) if isinstance(one, str) else one for one in body["input"]]
            results = {"data": [{"embedding": [0.5]} for _ in encoded[missing:]]}
        tokens = sum(min(len(ids), body.get("truncate_prompt_tokens", limit)) for ids in encoded)
        return web.json_response({**results, "usage": {"total_tokens": tokens}})

    return ScriptedServer(script=answer, **options)


@pytest.fixture
def rows(tmp_path):
    def write(*rows):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return PromptsDataset(str(tmp_path / "rows.json"), output_len=1)

    return write


@pytest.mark.parametrize(
    "client", [EmbeddingsClient(4), EmbeddingsClient(4, prompt_as="ids"), RerankClient(4)]
)
@pytest.mark.model
def test_inputs_go_in_batches_and_only_figures_with_a_meaning_come_back(client):
    with encoder() as server:
        measured = run(server, RandomDataset(10, 60), client, tokenizer=MINILM, warmups=1)
    inputs = [body.get("input") or body["documents"] for body in server.bodies]
    assert (sorted(map(len, inputs)), len({str(one) for batch in inputs for one in batch})) == (
        [2, 4, 4, 4],
        14,
    )
    metrics = measured.metrics
    assert (metrics["total_items"], metrics["total_input_tokens"], reasons(measured)) == (10, 600, set())
    assert metrics["item_throughput"] * 60 == pytest.approx(metrics["total_token_throughput"])
    assert not [name for name in metrics if any(word in name for word in ("ttf", "tpot", "itl", "output"))]
    assert "unverified" not in notes(measured)


@pytest.mark.parametrize("client", [EmbeddingsClient(2), RerankClient(2)])
@pytest.mark.model
def test_a_missing_result_and_an_input_that_was_cut_are_invalid(client):
    def verdict(server, **request):
        with server:
            return reasons(run(server, RandomDataset(2, 600), client, tokenizer=MINILM, request=request))

    assert verdict(encoder(limit=1000, missing=1)) == {"ignored_setting"}
    assert verdict(encoder()) == {"prompt_drift"}
    assert verdict(encoder(), truncate_prompt_tokens=100) == set()
    with pytest.raises(ConfigError, match="do not fit the model's context of 599"):
        verdict(encoder(card={"max_model_len": 599}))
    assert verdict(encoder(limit=600, card={"max_model_len": 600})) == set()


@pytest.mark.model
def test_a_cut_is_seen_without_a_tokenizer(rows):
    with encoder(model="an alias") as server:
        short, long = (
            run(server, rows({"text": "harbour " * words}), EmbeddingsClient()) for words in (50, 900)
        )
    assert (reasons(short), reasons(long)) == (set(), {"prompt_drift"})


@pytest.mark.parametrize(
    "row",
    [
        {"query": "tides", "documents": ["moon", "sun", "cats"]},
        {"query": "tides", "documents": [{"text": "moon"}, {"text": "sun"}, {"text": "cats"}]},
        {"query": "tides", "Passages": '["moon", "sun", "cats"]'},
        {"body": {"query": "tides", "documents": ["moon", "sun", "cats"]}},
    ],
)
@pytest.mark.model
def test_a_row_may_bring_its_own_query_and_documents(rows, row):
    with encoder() as server:
        measured = run(server, rows(row), RerankClient())
    assert server.bodies == [{"model": "scripted", "query": "tides", "documents": ["moon", "sun", "cats"]}]
    assert (measured.metrics["total_items"], reasons(measured)) == (3, set())


@pytest.mark.parametrize("fields", [{"hits": ["moon"]}, {"documents": [{"body": "moon"}]}])
@pytest.mark.model
def test_a_query_is_never_ranked_in_place_of_its_documents(rows, fields):
    with encoder() as server, pytest.raises(ConfigError, match="the row with id 0"):
        run(server, rows({"query": "tides", **fields}), RerankClient())


@pytest.mark.parametrize(
    ("client", "options", "message"),
    [
        (EmbeddingsClient(), {}, "client=embeddings"),
        (RerankClient(), {}, "client=rerank"),
        (ChatClient(), {"images": 1}, "no images"),
    ],
)
def test_inferlabs_own_engine_refuses_them_by_name(client, options, message, tiny_model):
    with (
        ScriptedServer(card={"extensions": ["detokenize"]}) as server,
        pytest.raises(ConfigError, match=message),
    ):
        run(server, RandomDataset(1, 8, **options), client, tokenizer=tiny_model)


def images_in(body):
    parts = [part for m in body["messages"] if isinstance(m["content"], list) for part in m["content"]]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_made_up_images_are_all_different_and_their_tokens_are_no_drift(tiny_model):
    dataset = RandomDataset(3, 8, 2, images=2, image_size=(64, 48))
    with ScriptedServer(card={"owned_by": "vllm"}) as server:
        for _ in range(2):
            assert reasons(run(server, dataset, ChatClient(), tokenizer=tiny_model, warmups=1)) == set()
        with pytest.raises(ConfigError, match="images need client=chat"):
            run(server, dataset, tokenizer=tiny_model)
    images = [image for body in server.bodies for image in images_in(body)]
    assert ({image.size for image in images}, len({image.tobytes() for image in images})) == ({(64, 48)}, 16)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What is it?", "image": "dot.png"},
        {"images": ["dot.png"], "conversations": [{"from": "human", "value": "<image>\nWhat is it?"}]},
        {"turns": [{"text": "What is it?", "image": "dot.png"}]},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": "dot.png"}},
                        {"type": "text", "text": "What is it?"},
                    ],
                }
            ]
        },
        {
            "image": "dot.png",
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
            ],
        },
        "parquet",
    ],
)
def test_a_files_images_are_sent(rows, row, tmp_path):
    Image.new("RGB", (9, 7)).save(tmp_path / "dot.png")
    dataset = rows(row)
    if row == "parquet":
        image = {"bytes": (tmp_path / "dot.png").read_bytes(), "path": "elsewhere.png"}
        pandas.DataFrame([{"prompt": "What is it?", "image": image}]).to_parquet(dataset.path)
    with ScriptedServer() as server:
        run(server, dataset, ChatClient())
    assert [image.size for image in images_in(server.bodies[0])] == [(9, 7)]
    assert server.bodies[0]["messages"][0]["content"][1:] == [{"type": "text", "text": "What is it?"}]


@pytest.mark.parametrize(
    ("name", "cause"), [("none.png", "No such file"), ("rows.json", "it is no whole image")]
)
def test_an_image_that_cannot_be_read_is_named_with_its_line(rows, name, cause):
    with (
        ScriptedServer() as server,
        pytest.raises(ConfigError, match=f"line 1, field 'image': .*{name}: {cause}"),
    ):
        run(server, rows({"prompt": "a", "image": name}), ChatClient())


@pytest.mark.parametrize("mark", ["<image>", [{"type": "image"}, {"type": "text", "text": ""}]])
def test_a_rows_images_go_to_the_turns_that_mark_them(rows, mark):
    question, urls = {"role": "user", "content": mark}, ["data:,1", "data:,2"]
    messages = [question, {"role": "assistant", "content": "a"}, question]
    with ScriptedServer() as server:
        run(server, rows({"messages": messages, "images": urls}), ChatClient())
        assert "an image's place is marked" in notes(run(server, rows({"messages": messages}), ChatClient()))
        with pytest.raises(ConfigError, match="it has 1, and the conversation marks 2"):
            run(server, rows({"messages": messages, "images": urls[:1]}), ChatClient())
    assert [m["content"][0]["image_url"]["url"] for m in server.bodies[0]["messages"][::2]] == urls
    assert "<image>" not in str(server.bodies[0])


def test_an_image_that_is_cut_short_is_refused(rows, tmp_path):
    Image.effect_noise((200, 200), 50).save(whole := io.BytesIO(), "JPEG")
    (tmp_path / "cut.jpg").write_bytes(whole.getvalue()[:1000])
    with ScriptedServer() as server, pytest.raises(ConfigError, match=r"cut\.jpg: it is no whole image"):
        run(server, rows({"prompt": "what?", "image": "cut.jpg"}), ChatClient())
