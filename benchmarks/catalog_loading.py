"""How long a catalog's file takes to load, and how much memory stays taken, each in a new process.

python benchmarks/catalog_loading.py [ITEMS]
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import orjson
import psutil

from inferlab.engine.models.files import ModelFiles
from inferlab.engine.requests.catalogs import Catalogs
from inferlab.engine.requests.tokenizer import Tokenizer

MODEL, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152


def write_files(folder: Path, count: int) -> None:
    tokenizer, generator = Tokenizer(ModelFiles(MODEL).folder), np.random.default_rng(0)
    words = [word for word in map(tokenizer.decode, ([i] for i in range(VOCAB_SIZE))) if word[1:].isalpha()]
    words = [word for word in words if word[0] == " " and word.isascii()][:8192]
    codes = generator.integers(8192, size=(count, 4))
    names = np.array(["Ġ" + word[1:] for word in words], object)
    (folder / "3 ids.json").write_bytes(orjson.dumps(codes[:, :3].tolist()))
    (folder / "8 ids of 256.json").write_bytes(
        orjson.dumps(generator.integers(256, size=(count, 8)).tolist())
    )
    by_key = {str(key): item for key, item in enumerate(names[codes[:, :3]].tolist())}
    (folder / "3 token strings, by key.json").write_bytes(orjson.dumps(by_key))
    (folder / "4 words.txt").write_text("\n".join(map("".join, np.array(words, object)[codes])))


def load(path: Path) -> str:
    tokenizer, process = Tokenizer(ModelFiles(MODEL).folder), psutil.Process()
    before, started = process.memory_info().rss, time.perf_counter()
    loaded = Catalogs({"a": str(path)}, tokenizer, VOCAB_SIZE).named["a"]
    seconds, kept = time.perf_counter() - started, process.memory_info().rss - before
    return (
        f"{path.name}: {seconds:.1f} s, {kept / 1e6:.0f} MB kept, {loaded.trie.nbytes / 1e6:.0f} in the trie"
    )


def main(count: str = "1000000") -> None:
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, **fresh) as pool:
        pool.submit(write_files, Path(folder), int(count)).result()
        for line in pool.map(load, sorted(Path(folder).iterdir())):
            print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
