"""The HTTP headers of a request: the user's own, and those that carry the API key."""

import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from inferlab import ConfigError

ANTHROPIC_VERSION = "anthropic-version"  # a request with this header speaks Anthropic's protocol
ANTHROPIC_HOST = "api.anthropic.com"


def with_key(headers: Mapping[str, str], api_key: str | None, url: str) -> dict[str, str]:
    """The headers, with the key wherever the server at `url` may look for it."""
    if not api_key:
        return dict(headers)
    keys = {"Authorization": f"Bearer {api_key}"}
    if ANTHROPIC_VERSION in map(str.lower, headers):
        # vLLM and SGLang read only a bearer token, even on that route. Anthropic may refuse two keys at once.
        keys = ({} if urlsplit(url.strip()).hostname == ANTHROPIC_HOST else keys) | {"x-api-key": api_key}
    return merged(keys, headers)


def merged(defaults: Mapping[str, str], headers: Mapping[str, str]) -> dict[str, str]:
    """A header overrules a default of the same name, in any case of its letters."""
    given = set(map(str.lower, headers))
    return {name: value for name, value in defaults.items() if name.lower() not in given} | dict(headers)


def _checked(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise ConfigError(
                f"client.headers: {name!r} must be a plain name with one line of ASCII as its value"
            )
    return headers


Headers = Annotated[dict[str, str], AfterValidator(_checked)]
