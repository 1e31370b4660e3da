"""Writes one choice: turns the core's updates into what the caller asked to see."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import Literal

from inferlab.engine.jobs import Job, Logprob, Update
from inferlab.engine.requests.detokenize import TextStream
from inferlab.engine.requests.outputs import Output, Token
from inferlab.engine.requests.params import ChatParams, Params
from inferlab.engine.requests.prompts import TokenizedPrompt

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class LazyOutput:
    """An Output whose log-probabilities, which may be millions, are made only as they are read."""

    output: Output
    logprobs: Iterator[Token] | None

    def complete(self) -> Output:
        return self.output if self.logprobs is None else replace(self.output, logprobs=list(self.logprobs))


class ChoiceWriter:
    def __init__(self, index: int, prompt: TokenizedPrompt, params: Params, job: Job) -> None:
        self._index = index
        self._prompt = prompt
        self._params = params
        self._job = job
        self._forced_ids = job.prompt[1:] if job.source and not job.catalog else []  # until the first update
        self._sampled = 0
        self._shown = prompt.tokenizer.pieces_for(params)
        drops = prompt.tokenizer.drops_first_space(params)
        self._new_text = partial(TextStream, self._shown, params, drops_first_space=drops)
        self._stop_search = self._new_text() if params.stop else None
        self._text: TextStream | None = None  # until the first output
        self._text_offset = 0
        # What has been added since the last output.
        self._ids = array("i")
        self._silent_ids = 0  # at the end: an EOS token is counted, but has no text
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] | None = None
        self._score: float | None = None
        self._item: int | None = None
        self._cached_tokens = 0
        self._stop_reason: str | int | None = None
        self.finish_reason: Literal["stop", "length"] | None = None

    def add(self, update: Update) -> int:
        """Keep the update as far as the choice goes, and say how many tokens that is."""
        self._sampled += len(update.token_ids)
        if self._forced_ids:
            update = self._with_forced(update)
        job, params, ids, self.finish_reason = self._job, self._params, update.token_ids, update.finish_reason
        eos_id = ids[-1] if self.finish_reason == "stop" and ids and ids[-1] in job.stop_ids else None
        if job.rules and job.rules.forced_last_id is not None and self._sampled == job.max_tokens:
            self.finish_reason = "length"  # its EOS was forced, so it is cut short all the same
        spoken = ids if eos_id is None or params.include_stop_str_in_output else ids[:-1]
        if params.use_beam_search:
            ids = spoken
        if eos_id is not None and eos_id in params.stop_token_ids:
            self._stop_reason = eos_id
        if self._stop_search:
            _, used = self._stop_search.feed(spoken, last=self.finish_reason is not None)
            if self._stop_search.stopped_at is not None:
                ids = spoken = ids[:used]
                self.finish_reason, self._stop_reason = "stop", self._stop_search.stopped_at

        self._ids.extend(ids)
        self._silent_ids = len(ids) - len(spoken)
        self._logprobs += update.logprobs or ()
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = update.prompt_logprobs
        self._score, self._item, self._cached_tokens = update.score, update.item, update.cached_tokens
        return len(ids)

    def take(self) -> LazyOutput:
        """All that was added since the last output."""
        params, ids = self._params, self._ids.tolist()
        echo = self._echo() if params.echo and self._text is None else ""
        self._text = self._text or self._new_text()
        spoken = ids[: len(ids) - self._silent_ids]
        text = self._text.feed(spoken, last=self.finish_reason is not None)[0] if params.detokenize else ""
        output = Output(
            index=self._index,
            text=echo + text,
            token_ids=ids,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            logprobs=None,
            score=self._score,
            cached_tokens=self._cached_tokens,
            _prompt=self._prompt,
            item=self._item,
        )
        lazy = LazyOutput(output, None if params.num_top_logprobs is None else self._tokens(ids, echo))
        self._ids, self._logprobs, self._prompt_logprobs = array("i"), [], None
        return lazy

    def _with_forced(self, update: Update) -> Update:
        """The core reads a forced first token with the prompt. The answer has it, and it is certain."""
        forced, self._forced_ids = self._forced_ids, []
        shown = min(self._job.logprobs or 0, 1)
        certain = [Logprob(0.0, [token_id] * shown, [0.0] * shown) for token_id in forced]
        logprobs = None if update.logprobs is None else certain + update.logprobs
        return update._replace(token_ids=[*forced, *update.token_ids], logprobs=logprobs)

    def _echo(self) -> str:
        if isinstance(self._params, ChatParams):  # as in vLLM: the message that the answer goes on from
            last = self._params.messages[-1]
            return last.content if last.role == "assistant" else ""
        return self._prompt.text if self._params.detokenize else self._prompt.source or ""

    def _tokens(self, ids: list[int], echo: str) -> Iterator[Token]:
        offsets = self._offsets(ids, self._shown, self._text_offset + len(echo))
        self._text_offset, dropped = offsets[-1], self._text.dropped_spaces if self._text else 0
        tokens = map(self._token, ids, self._logprobs, [max(offset - dropped, 0) for offset in offsets])
        if self._prompt_logprobs is None:
            return tokens
        offsets = self._offsets(self._prompt.ids, self._prompt.tokenizer.pieces, 0)
        # The text may have lost its start to truncation, or gained a start token or a space.
        shift = len(echo) - offsets[-1] if self._params.truncation_side == "left" else 0
        offsets = [max(0, offset + shift) for offset in offsets]
        return chain(map(self._token, self._prompt.ids, [None, *self._prompt_logprobs], offsets), tokens)

    def _offsets(self, ids: list[int], pieces: Mapping[int, bytes], start: int) -> list[int]:
        """Where each token starts in the text, and where the last one ends."""
        if not self._params.detokenize:
            return [start] * (len(ids) + 1)
        lengths = (len(pieces[token_id].translate(None, _CONTINUATION_BYTES)) for token_id in ids)
        return list(accumulate(lengths, initial=start))

    def _token(self, token_id: int, logprob: Logprob | None, text_offset: int) -> Token:
        if logprob is None:
            return Token(token_id, self._piece(token_id), None, (), text_offset)
        top = tuple(
            Token(other, self._piece(other), max(LOWEST_LOGPROB, value)) for other, value in logprob.top
        )
        return Token(token_id, self._piece(token_id), max(LOWEST_LOGPROB, logprob.value), top, text_offset)

    def _piece(self, token_id: int) -> bytes | None:
        return self._prompt.tokenizer.pieces[token_id] if self._params.detokenize else None
