"""Sends the same loads through chat, messages and responses on llama.cpp, and compares them by request.

python benchmarks/protocols.py MODEL.gguf TOKENIZER [KEY=VALUE ...]    # with llama-server on the PATH
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RUN = str(Path(sys.executable).with_name("run"))
CLIENTS = ("chat", "messages", "responses")
COMPARED = ("prompt_tokens", "cached_tokens", "output_tokens", "outputs")
TOPICS = ("rain", "a violin", "the moon", "bread")
# Each client gets a new server with one slot, so that its cache and its arithmetic are the same each time.
SETUP = ["engine=llamacpp", "engine.flags.parallel=1", "engine.flags.ctx-size=2048"]
SETUP += ["engine.cache=none"]  # it begins empty; otherwise each run would draw other synthetic prompts
# llama.cpp cannot ignore EOS at /v1/messages, so no client asks for that.
LOAD = ["request.ignore_eos=false", "dataset.output_len=16", "load.concurrency=1", "load.warmups=0"]


def main(folder: Path, keys: list[str]) -> int:
    chats = folder / "chats.jsonl"
    chats.write_text("".join(json.dumps({"messages": conversation(topic)}) + "\n" for topic in TOPICS))
    loads = {
        "synthetic prompts": ["dataset.num_prompts=6", "dataset.input_len=48", "dataset.prefix_len=32"],
        "sessions": ["dataset=prompts", f"dataset.path={chats}", "dataset.sessions=true"],
    }
    print("| load | client | requests | prompt | cached | output | requests unlike chat's | verdict |")
    print("|---" * 8 + "|")
    unlike = 0
    for name, load in loads.items():
        results = {
            client: measured(folder, [*SETUP, *load, *LOAD, f"client={client}", *keys]) for client in CLIENTS
        }
        for client, (rows, verdict) in results.items():
            pairs = zip(rows, results["chat"][0], strict=True)
            differ = sum(any(row[key] != chat[key] for key in COMPARED) for row, chat in pairs)
            totals = " | ".join(str(sum(row[key] for row in rows)) for key in COMPARED[:3])
            print(f"| {name} | {client} | {len(rows)} | {totals} | {differ} | {verdict} |", flush=True)
            unlike += differ
    return unlike


def conversation(topic: str) -> list[dict[str, str]]:
    messages = [{"role": "system", "content": "You answer in a few words."}]
    for question in (f"What is {topic}?", "Is that good? Say yes or no.", "Tell me more."):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": "..."}]
    return messages


def measured(folder: Path, keys: list[str]) -> tuple[list[dict[str, Any]], str]:
    out = Path(tempfile.mkdtemp(dir=folder))
    subprocess.run([RUN, *keys, f"output_dir={out}", "tracking.uri=null"], check=True, stdout=sys.stderr)
    (repeat,) = out.glob("*/0")
    reasons = json.loads((repeat / "result.json").read_text())["verdict"]["reasons"]
    rows = list(map(json.loads, (repeat / "requests.jsonl").read_text().splitlines()))
    return rows, " ".join(reason["code"] for reason in reasons) or "valid"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    model, tokenizer, *others = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(bool(main(Path(scratch), [f"model={model}", f"tokenizer={tokenizer}", *others])))
