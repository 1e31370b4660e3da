"""How much sooner the second of two long prompts with a common start reaches its first token, over HTTP.

python benchmarks/prefix_cache.py [MODEL [PAIRS]]
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import urlopen

from inferlab import Launch
from inferlab.contracts.specs import SMALL_MODEL
from inferlab.plugins.engines.builtin import Builtin

PROMPT_TOKENS, SHARED_TOKENS = 4096, 3584


def first_token(url: str, prompt: list[int]) -> tuple[float, int]:
    """Seconds to the first token, and the cached tokens that the server reports."""
    body = {"prompt": prompt, "max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    with urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        response.readline()
        seconds = time.perf_counter() - started
        usage = json.loads(response.read().split()[-3])["usage"]
    return seconds, usage["prompt_tokens_details"]["cached_tokens"]


def main(model: str = SMALL_MODEL, pairs: str = "3") -> None:
    rng = random.Random(0)

    def ids(count: int) -> list[int]:
        return rng.choices(range(3, 256), k=count)

    with (
        tempfile.TemporaryDirectory() as folder,
        Builtin().start(Launch(model, Path(folder, "log"))) as handle,
    ):
        assert handle.url is not None
        first_token(handle.url, ids(512))  # a warm-up
        for _ in range(int(pairs)):
            shared = ids(SHARED_TOKENS)
            cold_s, cold = first_token(handle.url, shared + ids(PROMPT_TOKENS - SHARED_TOKENS))
            warm_s, warm = first_token(handle.url, shared + ids(PROMPT_TOKENS - SHARED_TOKENS))
            print(
                f"first {cold_s:.3f} s ({cold} cached), second {warm_s:.3f} s ({warm} cached): "
                f"{cold_s / warm_s:.1f} times sooner"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
