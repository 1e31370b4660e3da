"""Counts who holds each page, and keeps released pages for requests that start the same way."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Every page is free, cached or held. Cached pages are evicted least recently used first."""

    def __init__(self, total: int, *, keep_released: bool) -> None:
        self.total = total
        self.keep_released = keep_released
        self._holders = [0] * total
        self._free = list(reversed(range(total)))
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of_key: dict[bytes, int] = {}
        self._key_of_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    def available(self, besides: Iterable[int] = ()) -> int:
        """How many pages `take` could give once those in `besides` are shared."""
        return self.free + self.cached - sum(page in self._cached for page in besides)

    def take(self, count: int) -> list[int]:
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._cached.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that it is evicted first: a page is of no use without those before it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if self.keep_released and page in self._key_of_page:
                self._cached[page] = None
            else:
                self._unpublish(page)
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Let others find a full page by its key."""
        if key not in self._page_of_key:
            self._page_of_key[key] = page
            self._key_of_page[page] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are published."""
        pages = []
        for key in keys:
            if key not in self._page_of_key:
                break
            pages.append(self._page_of_key[key])
        return pages

    def publish_whole(self, key: bytes, pages: Sequence[int]) -> None:
        """Let others find pages that are of use only together. They replace what is left of earlier ones."""
        if self.find_whole(key, len(pages)):
            return
        for part, page in enumerate(pages):
            if (remnant := self._page_of_key.get(key + part.to_bytes(4))) is not None:
                self._unpublish(remnant)
                self.discard([remnant])
            self.publish(page, key + part.to_bytes(4))

    def find_whole(self, key: bytes, count: int) -> list[int]:
        """All `count` pages, or none if any was evicted."""
        pages = self.find(key + part.to_bytes(4) for part in range(count))
        return pages if len(pages) == count else []

    def discard(self, pages: Iterable[int]) -> None:
        """Free released pages that were published, but will not be computed after all."""
        for page in pages:
            if page in self._cached:
                del self._cached[page]
                self._unpublish(page)
                self._free.append(page)

    def unpublish_all(self) -> None:
        self._free.extend(self._cached)
        self._cached.clear()
        self._page_of_key.clear()
        self._key_of_page.clear()

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        self._unpublish(page)
        return page

    def _unpublish(self, page: int) -> None:
        if page in self._key_of_page:
            del self._page_of_key[self._key_of_page.pop(page)]
