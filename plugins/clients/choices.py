"""Builds one choice from its chunks, and tells those with a token from those without."""

from array import array
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from inferlab import Choice, ToolCall
from inferlab.plugins.clients.tokens import read_logprobs


@dataclass(slots=True)
class GrowingChoice:
    """A token may have no text: a special one, or a part of a character. But a chunk with no text may also be
    an opening, a heartbeat or an ending. Which it was is decided at the end, from the count of tokens.
    """

    texts: list[str] = field(default_factory=list)  # of each chunk that may be a token
    times_s: list[float] = field(default_factory=list)
    blanks: list[int] = field(default_factory=list)  # the places of the chunks that have no sign of a token
    ends_on_blank: bool = False  # whether the last of them came with the finish reason
    has_begun: bool = False
    opens_on_blank: bool = False
    thoughts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    score: float | None = None
    item: int | None = None
    refusal: str = ""
    calls: list[str] = field(default_factory=list)  # the text from its first tool call on
    tool_calls: "GrowingCalls | None" = None
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # of each chunk, as they came

    def add(self, choice: dict[str, Any], time_s: float) -> None:
        """Take in a chunk's choice, or a whole answer's."""
        message = choice.get("delta") or choice.get("message")
        thought = call = None
        if message:
            text, thought, call = _read_message(message)
            if call is not None:
                text = (text or "") + call
                self.tool_calls = self.tool_calls or GrowingCalls()
                self.tool_calls.add(message)
            if self.calls or call is not None:
                self.calls.append((text if self.calls else call) or "")
            self.refusal += message.get("refusal") or ""
        else:
            text = choice.get("text")
        is_first, self.has_begun = not self.has_begun, True
        was_over, reason = self.finish_reason is not None, choice.get("finish_reason")
        self.finish_reason = reason or self.finish_reason
        if isinstance(score := choice.get("score"), int | float):
            self.score = score
        if isinstance(item := choice.get("item"), int):
            self.item = item
        if logprobs := choice.get("logprobs"):
            self.logprobs.append(logprobs)
        token_ids = choice.get("token_ids")
        if not (text or thought or token_ids or call is not None):
            if text is None or was_over or (is_first and message and message.get("role")):
                return
            self.blanks.append(len(self.texts))
            self.ends_on_blank, self.opens_on_blank = bool(reason), self.opens_on_blank or is_first
        if thought:
            self.thoughts.append(thought)
        if token_ids:
            self.token_ids += token_ids
        self.texts.append(text or "")
        self.times_s.append(time_s)

    @property
    def is_empty(self) -> bool:
        return self.finish_reason is None and len(self.blanks) == len(self.texts)

    def finished(self, tokens: int | None, *, is_stream: bool, keeps_tokens: bool = False) -> Choice:
        """`tokens` is how many a stream should have shown, if that is known."""
        texts, times_s = self.texts, self.times_s if is_stream else []
        if times_s and (others := self._no_tokens(tokens)):
            kept = [place for place in range(len(texts)) if place not in others]
            texts, times_s = [texts[place] for place in kept], [times_s[place] for place in kept]
        return Choice(
            _joined(texts),
            self.token_ids,
            array("d", times_s),  # it takes a quarter of the memory of a list
            self.finish_reason,
            reasoning=_joined(self.thoughts),
            score=self.score,
            item=self.item,
            calls=_joined(self.calls),
            tool_calls=self.tool_calls.finished() if self.tool_calls else (),
            logprobs=list(read_logprobs(self.logprobs)) if keeps_tokens else (),
            chunk_ends=array("I", accumulate(map(len, texts))) if times_s else (),
        )

    def _no_tokens(self, tokens: int | None) -> set[int]:
        """The places of the blank chunks that were no tokens."""
        blanks = self.blanks
        if not blanks or tokens == len(self.texts):
            return set()
        ending = blanks[-1:] if self.ends_on_blank else []
        others = blanks[: len(blanks) - len(ending)]
        too_many = len(self.texts) - len(ending) - tokens if tokens is not None else -1
        if too_many < 0:  # chunks are not tokens one for one, so only the likeliest openings are left out
            too_many = int(self.opens_on_blank)
        return {*others[:too_many], *ending}


class GrowingCalls:
    """A call's pieces share an index. Some servers give every call the same one, or none, and a new id."""

    def __init__(self) -> None:
        self._calls: list[tuple[list[str], list[str]]] = []  # the pieces of each name, and of its arguments
        self._open: dict[int, tuple[str | None, int]] = {}  # by index: the id, and the place in `_calls`

    def add(self, message: dict[str, Any]) -> None:
        for place, call in enumerate(message.get("tool_calls") or [{"function": message["function_call"]}]):
            index = place if call.get("index") is None else call["index"]
            function, known = call.get("function") or {}, self._open.get(index)
            if known is None or (function.get("name") and call.get("id") and call["id"] != known[0]):
                known = self._open[index] = call.get("id"), len(self._calls)
                self._calls.append(([], []))
            names, arguments = self._calls[known[1]]
            if (name := function.get("name")) and [name] != names:  # some repeat it in every chunk
                names.append(name)
            arguments.append(function.get("arguments") or "")

    def finished(self) -> list[ToolCall]:
        return [ToolCall(_joined(names), _joined(arguments)) for names, arguments in self._calls]


def _joined(texts: list[str]) -> str:
    """A server that counts in UTF-16 may send a character's two halves apart."""
    return "".join(texts).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _read_message(message: dict[str, Any]) -> tuple[str | None, str | None, str | None]:
    """Its text, its reasoning, and the names and arguments of its tool calls."""
    text, thought = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
    if isinstance(text, list):
        thought = thought or "".join(
            _text_of(part.get("thinking")) for part in text if isinstance(part, dict)
        )
        text = _text_of(text)
    if not (message.get("tool_calls") or message.get("function_call")):
        return text, thought, None
    functions = [call.get("function") or {} for call in message.get("tool_calls") or ()]
    parts = (f.get(key) for f in functions or [message["function_call"]] for key in ("name", "arguments"))
    return text, thought, "".join(part or "" for part in parts)


def _text_of(content: Any) -> str:
    """Of a text, of a part such as {"type": "text", "text": ...}, or of a list of them."""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    return _text_of(content.get("text")) if isinstance(content, dict) else content or ""
