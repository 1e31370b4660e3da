"""No web page drives the server, and no foreign name reaches it, unless a key allows that."""

from contextlib import closing

import pytest

from support.serving import CHAT, COMPLETIONS, serving

BODY = {"prompt": list(range(100, 140)), "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
POSTS = [COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/reset_prefix_cache"]
ROUTES = [(route, BODY) for route in POSTS] + [
    (route, None) for route in ("/v1/models", "/metrics", "/health")
]
PAGE = "https://app.example"


def status(server, **headers):
    return server.call(COMPLETIONS, BODY, headers)[0]


def answer_to(server, method, body=None, **headers):
    with closing(server.send(COMPLETIONS, body, headers, method)) as connection:
        response = connection.getresponse()
        return response.status, response.headers


@pytest.mark.parametrize(
    ("headers", "key"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, "engine.allowed_origins"),
        ({"Host": "other.example"}, "engine.allowed_hosts"),
    ],
)
def test_a_stranger_is_refused_on_every_route_and_changes_nothing(server, headers, key):
    server.ok(COMPLETIONS, BODY)
    before = server.metrics()
    for route, body in ROUTES:
        code, answer = server.call(route, body, headers)
        assert (code, key in answer["error"]["message"]) == (403, True), route
    assert server.metrics()["prompt_tokens_total"] == before["prompt_tokens_total"]
    assert server.ok(COMPLETIONS, BODY)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_pages_of_this_machine_and_of_no_origin_are_strangers_too(server):
    for origin in ("null", "", "http://localhost:3000", server.url):
        assert status(server, Origin=origin) == 403, origin
    code, headers = answer_to(server, "OPTIONS", Origin=PAGE)
    assert (code, headers["Access-Control-Allow-Origin"]) == (403, None)


def test_only_the_names_of_this_machine_reach_loopback(server):
    for host in (
        "localhost",
        "LocalHost.:9000",
        "llm.localhost",
        "127.0.0.2:1",
        "[::1]:8000",
        "0.0.0.0:8000",
    ):
        assert status(server, Host=host) == 200, host
    for host in (
        "localhost.other.example",
        "127.0.0.1.other.example",
        "notlocalhost",
        "a@localhost",
        "10.0.0.1",
    ):
        assert status(server, Host=host) == 403, host


@pytest.mark.parametrize("written", [PAGE, "HTTPS://App.Example:443/"])
def test_an_allowed_page_can_ask_first_and_read_its_answers(server, written):
    key = {"Authorization": "Bearer open-sesame"}
    with serving(server.llm, api_key="open-sesame", allowed_origins=[written]) as guarded:
        question = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        code, headers = answer_to(guarded, "OPTIONS", Origin=PAGE, **question)
        assert (code, headers["Access-Control-Allow-Origin"]) == (204, PAGE)
        assert headers["Access-Control-Allow-Headers"] == "authorization"
        for body, given, expected in [(BODY, key, 200), (BODY | {"stream": True}, key, 200), (BODY, {}, 401)]:
            code, headers = answer_to(guarded, "POST", body, Origin=PAGE, **given)
            assert (code, headers["Access-Control-Allow-Origin"]) == (expected, PAGE)
        for other in ("http://app.example", f"{PAGE}:8443", f"{PAGE}.other.example"):
            assert status(guarded, Origin=other, **key) == 403, other


@pytest.mark.parametrize(
    ("access", "expected"),
    [
        ({"allowed_hosts": ["LLM.example:443"]}, [200, 403, 403]),
        ({"host": "llm.example"}, [200, 403, 403]),
        ({"allowed_hosts": ["*"]}, [200, 200, 403]),
        ({"allowed_origins": ["*"]}, [403, 403, 200]),
        ({"address": "0.0.0.0"}, [200, 200, 403]),
        ({"address": "0.0.0.0", "allowed_hosts": ["llm.example"]}, [200, 403, 403]),
    ],
    ids=str,
)
def test_each_key_allows_what_it_names_and_no_more(server, access, expected):
    with serving(server.llm, **access) as guarded:
        callers = {"Host": "llm.example:8000"}, {"Host": "other.example"}, {"Origin": PAGE}
        assert [status(guarded, **headers) for headers in callers] == expected
        assert status(guarded) == 200
