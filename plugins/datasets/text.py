"""The option `dataset.text`, which says what the prompts of a synthetic dataset are made of."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Self

from inferlab import DatasetContext, Finding, InputFile, Run
from inferlab.plugins.datasets.corpus import read_prose, read_text
from inferlab.plugins.datasets.passages import TextIds, TextSource
from inferlab.plugins.datasets.synthetic import RandomSource, TokenSource


@dataclass(frozen=True, kw_only=True)
class SyntheticText:
    """The base of the datasets that make prompts from lengths."""

    synthetic: ClassVar[bool] = True

    text: Literal["ids", "prose"] | InputFile | None = field(default=None, metadata={"unset_means": "ids"})
    """What prompts are made of: random `ids`, English `prose`, or the text in the file at this path. Null
    means `prose` where a server decodes speculatively, and otherwise `ids`."""

    def source(self, context: DatasetContext) -> TokenSource:
        if self.text is None or self.text == "ids":
            return RandomSource.of(context)
        return TextSource(read_prose() if self.text == "prose" else read_text(self.text), context)

    def for_speculation(self) -> Self:
        return replace(self, text="prose") if self.text is None else self

    def check_run(self, run: Run) -> Iterator[Finding]:
        if not run.handle.speculates:
            return
        if self.text == "ids":
            message = (
                "the server decodes speculatively, and how often it accepts a draft after random ids says "
                "nothing about real text. Leave dataset.text unset, or set it to prose or a text file"
            )
            yield Finding("random_ids", message, "invalid")
        prompts = [prompt for each in run.records if isinstance(prompt := each.request.prompt, TextIds)]
        if prompts and (corpus := prompts[0].corpus).is_used_up:
            longest = max(each.prompt_tokens or 0 for each in run.records)
            yield _repetition(len(corpus), max(longest, *map(len, prompts)))


def _repetition(tokens: int, longest: int) -> Finding:
    if longest > tokens:
        message = (
            f"the text has {tokens:,} tokens, so prompts of up to {longest:,} repeat it. A model then copies "
            "from its prompt, and too many drafts are accepted. Set dataset.text to a longer file"
        )
        return Finding("repeated_text", message, "warning")
    return Finding(
        "repeated_text",
        f"the load is longer than the text's {tokens:,} tokens, so some requests hold the same passages. "
        "That favours a server that drafts from earlier requests. A longer file in dataset.text avoids it",
    )
