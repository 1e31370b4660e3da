"""Finds the reasoning that a server left in an answer's text, and tells its tags from a mention of them."""

import re

CLOSING_OF = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
OPENING = re.compile("|".join(map(re.escape, CLOSING_OF)))
CLOSING = re.compile("|".join(map(re.escape, CLOSING_OF.values())))
QUOTES = "`\"'“”()"
MID_SENTENCE = re.compile(r"[\w,:] \Z")
SENTENCE_GOES_ON = re.compile(r"[.,;:!?]| [a-z]|\s*\Z")
PREDICATE = re.compile(r" [a-z]+ [a-z]")

Span = tuple[int, int]


def answer_spans(text: str, starts_in_reasoning: bool | None) -> list[Span]:
    """The parts of `text` that are no reasoning. If it is not known how it starts, its looks decide."""
    start = 0
    if starts_in_reasoning or (starts_in_reasoning is None and closes_unopened(text)):
        if not (closing := CLOSING.search(text)):
            return []
        start = closing.end()
    spans = []
    while opening := _next_opening(text, start):
        spans.append((start, opening.start()))
        closing_tag = CLOSING_OF[opening[0]]
        if (end := text.find(closing_tag, opening.end())) < 0:
            return spans
        start = end + len(closing_tag)
    return [*spans, (start, len(text))]


def closes_unopened(text: str) -> bool:
    """Whether it looks as if it ends reasoning that the prompt began."""
    closing = CLOSING.search(text)
    if closing is None or OPENING.search(text, 0, closing.start()) or _is_quoted(closing, 0):
        return False
    before, after = text[: closing.start()][-2:], text[closing.end() :]
    if MID_SENTENCE.search(before):
        return not SENTENCE_GOES_ON.match(after)
    return not (before[-1:] in ("", " ") and PREDICATE.match(after))


def leaves_reasoning_open(prompt_end: str) -> bool:
    return prompt_end.rstrip().endswith(tuple(CLOSING_OF))


def _next_opening(text: str, start: int) -> re.Match[str] | None:
    """In mid-sentence a tag is only a word, unless the model has reasoned before and closes it too."""
    for opening in OPENING.finditer(text, start):
        before = text[start : opening.start()]
        if not before.strip():
            return opening
        if _is_quoted(opening, start):
            continue
        if text.find(CLOSING_OF[opening[0]], opening.end()) < 0:
            if before.endswith("\n"):
                return opening
        elif start or not MID_SENTENCE.search(before[-2:]):
            return opening
    return None


def _is_quoted(tag: re.Match[str], start: int) -> bool:
    text = tag.string
    around = text[tag.start() - 1 : tag.start()], text[tag.end() : tag.end() + 1]
    return all(char and char in QUOTES for char in around) or text.count("`", start, tag.start()) % 2 == 1
