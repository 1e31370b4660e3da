"""How many drafts llama.cpp accepts after random ids, after prose, and after text that repeats.

python benchmarks/speculation.py MODEL.gguf TOKENIZER [FLAG ...]

`llama-server` must be on the PATH. The flags choose its drafts, as `--spec-type ngram-mod` does.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

from inferlab import DatasetContext, Launch, Tokenizer
from inferlab.plugins import CommandEngine, RandomDataset
from inferlab.plugins.datasets.corpus import read_prose

PROMPTS, INPUT_LEN, OUTPUT_LEN = 12, 128, 48
SHORT_TEXT = 250  # characters, so that a prompt holds it more than twice


def counts(url: str, text: str, context: DatasetContext) -> Counter[str]:
    """The sums of what the server itself says of each answer."""
    total: Counter[str] = Counter()
    for request in RandomDataset(PROMPTS, INPUT_LEN, text=text).requests(context):
        body = {"prompt": list(request.prompt), "n_predict": OUTPUT_LEN, "temperature": 0, "ignore_eos": True}
        with urlopen(f"{url}/completion", json.dumps(body).encode()) as response:
            total.update(json.load(response)["timings"])
    return total


def main(model: str, tokenizer: str, *flags: str) -> None:
    engine = CommandEngine(["llama-server", "--model", "{model}", "--port", "{port}", *flags])
    with tempfile.TemporaryDirectory() as folder, engine.start(Launch(model, Path(folder, "log"))) as handle:
        assert handle.url is not None
        assert handle.speculates, "give flags that turn speculation on"
        (short := Path(folder, "short.txt")).write_text(read_prose()[-SHORT_TEXT:])
        loads = {
            "ids": ("ids", 0),
            "prose": ("prose", 0),
            "the same prose again": ("prose", 0),
            "other prose": ("prose", 1),
            "a text shorter than a prompt": (str(short), 0),
        }
        for name, (text, salt) in loads.items():
            total = counts(handle.url, text, DatasetContext(0, Tokenizer(tokenizer), salt=salt))
            accepted, decoded = (
                total["draft_n_accepted"],
                total["predicted_n"] - PROMPTS,
            )  # after the prefills
            print(
                f"{name}: {accepted} of {total['draft_n']} drafted tokens accepted, "
                f"{decoded / (decoded - accepted):.2f} tokens a step",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
