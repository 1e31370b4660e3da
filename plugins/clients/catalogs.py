"""The catalog of `request.choices_path`: read once, sent with each request, and held against the answers."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import orjson

from inferlab import Choice, ConfigError, Record, RequestOptions
from inferlab.engine import SetupError, read_catalog

SPECIAL_TOKEN = re.compile(r"<[^<>\s]+>")


class InlineCatalog:
    def __init__(self, path: Path) -> None:
        try:
            self.items = read_catalog(path)
        except SetupError as error:
            raise ConfigError(f"request.choices_path: {error}") from None
        self.serialized = orjson.Fragment(orjson.dumps({"choice": self.items}))
        self._places: dict[str, int] = {}
        for place, item in enumerate(self.items):
            if isinstance(item, str):
                self._places.setdefault(item, place)

    def identify(self, record: Record, options: RequestOptions) -> Record:
        """With each choice's `item` as its text or ids bear out, whether or not the server named one."""
        choices = [replace(choice, item=self._place(choice, options)) for choice in record.choices]
        return replace(record, choices=choices)

    def _place(self, choice: Choice, options: RequestOptions) -> int | None:
        if choice.item is None:
            return self._places.get(choice.answer, self._places.get(f" {choice.answer}"))
        if not 0 <= choice.item < len(self.items):
            return None
        item = self.items[choice.item]
        if isinstance(item, str):
            # A special token has no text.
            texts = _letters(item), _letters(SPECIAL_TOKEN.sub("", item))
            fits = not options.detokenize or _letters(choice.text) in texts
        else:  # an EOS token may follow an item's ids
            ids = list(choice.token_ids)
            fits = not ids or isinstance(item[0], str) or item in (ids, ids[:-1])
        return choice.item if fits else None


def inline_catalog(options: RequestOptions) -> InlineCatalog | None:
    """The first call reads the file, so a client makes it while it prepares."""
    if not options.choices_path:
        return None
    path, state = Path(options.choices_path).expanduser(), None
    with suppress(OSError):  # the reader says what is wrong
        status = path.stat()
        state = status.st_ino, status.st_size, status.st_ctime_ns
    return _read(path, state)


@lru_cache(maxsize=2)
def _read(path: Path, state: object) -> InlineCatalog:
    return InlineCatalog(path)


def _letters(text: str) -> str:
    """What a tokenizer leaves as it is: some add or drop a space, or normalize."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
