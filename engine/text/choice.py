"""Writes one choice: turns the core's updates into what the caller asked to see."""

from collections.abc import Mapping
from itertools import accumulate

from inferlab.engine.jobs import Logprob, Update
from inferlab.engine.outputs import Output, Token
from inferlab.engine.params import ChatParams, Params
from inferlab.engine.text.detokenize import TextStream
from inferlab.engine.text.prompts import Prompt

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class ChoiceWriter:
    def __init__(self, index: int, prompt: Prompt, params: Params, end_ids: frozenset[int]) -> None:
        self._index = index
        self._prompt = prompt
        self._params = params
        self._end_ids = end_ids
        self._shown = prompt.tokenizer.pieces_for(params)
        self._text = TextStream(self._shown, params)
        self._started = False
        self._text_offset = 0
        self.finished = False

    def write(self, update: Update) -> Output:
        params, ids, finish_reason = self._params, update.token_ids, update.finish_reason
        end_id = ids[-1] if finish_reason == "stop" and ids and ids[-1] in self._end_ids else None
        spoken = ids if end_id is None or params.include_stop_str_in_output else ids[:-1]
        if params.use_beam_search:
            ids = spoken
        stop_reason: str | int | None = end_id if end_id in params.stop_token_ids else None

        text = ""
        if params.detokenize:
            text, used = self._text.feed(spoken, last=finish_reason is not None)
            if self._text.stopped_at is not None:
                ids, finish_reason, stop_reason = ids[:used], "stop", self._text.stopped_at

        echo = self._echo() if params.echo and not self._started else ""
        logprobs = None if params.alternatives is None else self._logprobs(update, ids, echo)
        self._started, self.finished = True, finish_reason is not None
        return Output(
            index=self._index,
            text=echo + text,
            token_ids=ids,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            logprobs=logprobs,
            score=update.score,
            cached_tokens=update.cached_tokens,
            _prompt=self._prompt,
        )

    def _echo(self) -> str:
        if isinstance(self._params, ChatParams):  # as in vLLM: the message that the answer goes on from
            last = self._params.messages[-1]
            return last.content if last.role == "assistant" else ""
        return self._prompt.text if self._params.detokenize else self._prompt.source or ""

    def _logprobs(self, update: Update, ids: list[int], echo: str) -> list[Token]:
        tokens: list[Token] = []
        if update.prompt_logprobs is not None:
            offsets = self._offsets(self._prompt.ids, self._prompt.tokenizer.pieces, 0)
            # The text may have lost its start to truncation, or gained a start token or a space.
            shift = len(echo) - offsets[-1] if self._params.truncation_side == "left" else 0
            offsets = [max(0, offset + shift) for offset in offsets]
            tokens += map(self._token, self._prompt.ids, [None, *update.prompt_logprobs], offsets)
        offsets = self._offsets(ids, self._shown, self._text_offset + len(echo))
        self._text_offset = offsets[-1]
        tokens += map(self._token, ids, update.logprobs or (), offsets)
        return tokens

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
