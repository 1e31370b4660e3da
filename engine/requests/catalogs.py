"""An engine's catalogs: those that it loads at start-up, and those that requests bring."""

import math
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import orjson
from cachetools import LRUCache, cached

from inferlab.engine.errors import RequestError, SetupError
from inferlab.engine.host.collector import no_collection
from inferlab.engine.host.heap import trim_heap
from inferlab.engine.requests.catalog_files import Item, check_items, read_catalog
from inferlab.engine.requests.catalog_items import synthetic_trie, trie_of
from inferlab.engine.requests.params import Params
from inferlab.engine.requests.tokenizer import Tokenizer
from inferlab.engine.trie import Catalog, Trie

SYNTHETIC = re.compile(r"random:([1-9][0-9]{0,7})x([1-8])")  # in place of a file: the items, and ids in each
INLINE_FIELD = "structured_outputs"
MAX_INLINE_BYTES = 16 * 2**20  # as JSON
MAX_INLINE_TOKENS = 2**21
KEPT_BYTES, KEPT_LISTS = 128 * 2**20, 1024


@dataclass(frozen=True)
class Loaded:
    trie: Trie
    items: int  # as listed, equal ones too


def check_sources(files: Mapping[str, str]) -> None:
    """A slip of the finger need not wait for the weights to load."""
    for path in files.values():
        if not (SYNTHETIC.fullmatch(str(path)) or Path(path).expanduser().exists()):
            raise SetupError(
                f"the catalog {path} is no file. Name one, or ask for under 100 million synthetic items of "
                "1 to 8 tokens, as in random:1000000x3."
            )


class Catalogs:
    """Any thread may ask for one."""

    def __init__(self, files: Mapping[str, str], tokenizer: Tokenizer, vocab_size: int) -> None:
        # A list that comes again is not built again, even while the first is still being built.
        @cached(_KeptTries(), key=_digest, condition=threading.Condition())
        def inline(items: list[Item]) -> Trie:
            check_items(items)
            return trie_of(items, tokenizer, vocab_size, MAX_INLINE_TOKENS)

        self._inline = inline
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        with no_collection():  # which would walk the items again and again
            self.named = {name: self._load(str(path)) for name, path in files.items()}
        trim_heap()

    def of(self, params: Params) -> Catalog | None:
        if params.catalog is not None:
            if params.catalog not in self.named:
                known = ", ".join(self.named) or "none; load one with engine.catalogs.NAME=FILE"
                raise RequestError(
                    f"catalog {params.catalog!r:.80} is unknown. This engine has {known}.", "catalog"
                )
            trie = self.named[params.catalog].trie
        elif params.choices is not None:
            try:
                trie = self._inline(params.choices)
            except ValueError as error:
                raise RequestError(f"{INLINE_FIELD}.choice: {error}.", INLINE_FIELD) from None
        else:
            return None
        if params.ignore_eos:
            return Catalog(trie)
        eos_id = self._tokenizer.eos_id
        if eos_id is None or eos_id >= self._vocab_size:
            raise RequestError("this model has no EOS token to follow an item. Set ignore_eos.", "ignore_eos")
        return Catalog(trie, eos_id)

    def _load(self, path: str) -> Loaded:
        if synthetic := SYNTHETIC.fullmatch(path):
            count, tokens = map(int, synthetic.groups())
            return Loaded(synthetic_trie(count, tokens, self._vocab_size), count)
        items = read_catalog(path)
        try:
            return Loaded(trie_of(items, self._tokenizer, self._vocab_size), len(items))
        except ValueError as error:
            raise SetupError(f"the catalog {path} does not suit this model: {error}.") from None


class _KeptTries(LRUCache[bytes, Trie]):
    """The tries of inline lists, which are limited both in number and in bytes."""

    def __init__(self) -> None:
        super().__init__(math.inf, getsizeof=lambda trie: trie.nbytes)

    def __setitem__(self, key: bytes, trie: Trie) -> None:
        super().__setitem__(key, trie)
        while len(self) > KEPT_LISTS or self.currsize > KEPT_BYTES:
            self.popitem()


def _digest(items: list[Item]) -> bytes:
    try:
        as_json = orjson.dumps(items)
    except TypeError:
        as_json = ascii(items).encode()  # the checks will name the item at fault
    if len(as_json) > MAX_INLINE_BYTES:
        raise ValueError(f"it has over {MAX_INLINE_BYTES // 2**20} MiB. Load it with engine.catalogs")
    return blake2b(as_json).digest()
