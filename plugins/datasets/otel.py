"""Agents' own traffic, replayed from the OpenTelemetry spans of their calls to a model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Literal, NamedTuple

from inferlab import Chat, ConfigError, DatasetContext, Finding, Request, Run, Session
from inferlab.plugins.datasets.call_order import Timed, as_sessions, extending_chunks
from inferlab.plugins.datasets.model_calls import INPUT_TOKENS, Call, count_in, find_calls
from inferlab.plugins.datasets.overflow import fit_call, fit_trace
from inferlab.plugins.datasets.prompts import USUAL_OUTPUT_LEN
from inferlab.plugins.datasets.rows import Row, RowNotes
from inferlab.plugins.datasets.span_messages import (
    has_place_for_tools,
    recorded_answer,
    recorded_prompt,
    with_tools_as_text,
)
from inferlab.plugins.datasets.spans import read_spans
from inferlab.plugins.datasets.traces import Entry, SessionTrace, scaled

FEWEST_BYTES_A_TOKEN = 2  # text in most languages has three to five
TEMPLATE_TOKENS = 64
SYNTHETIC = (
    "the text is synthetic, of the recorded lengths. A longer prompt extends the one before it, and "
    "conversations share nothing, so the cache's hits are an estimate"
)
UNSENDABLE = "the recorded messages were not used, as they are cut short or hold links, files or sound"
PARTLY_RECORDED = (
    "the recorded messages are far shorter than the recorded tokens, as when the tools or the history were "
    "not captured. For prompts of the recorded lengths, set dataset.messages=synthetic"
)
NO_PROMPT = "they have neither whole messages nor a count of input tokens"
NO_OUTPUT_LEN = (
    f"neither an answer nor its length is recorded, so the other calls' median was asked for, or else "
    f"{USUAL_OUTPUT_LEN} tokens"
)


class _Replay(NamedTuple):
    call: Call
    chat: Chat | None  # None: its text is synthetic
    output_len: int


@dataclass(frozen=True)
class OtelDataset(SessionTrace):
    """OpenTelemetry's GenAI spans, as OTLP/JSON or in inference-perf's form: a file, or a folder of them."""

    messages: Literal["recorded", "synthetic"] = "recorded"
    """Whether to send the `recorded` messages where there are any, or `synthetic` text of their length."""
    tools: Literal["auto", "recorded", "text"] = "auto"
    """Whether tools, their calls and results are sent as `recorded`, or as the `text` of ordinary messages.
    Auto is `text` where our own engine serves a model whose chat template has no place for them."""
    recorded_model: str | None = None
    """Sends only the calls that were made to this model. Null sends those to every model."""

    def __post_init__(self) -> None:
        if not self.path:
            raise ConfigError("dataset=otel needs a file or a folder: set dataset.path")

    def requests(self, context: DatasetContext) -> list[Session]:
        notes = RowNotes("call")
        calls = self._chosen(find_calls(read_spans(str(self.path)), str(self.path), notes), context)
        replays = self._replays(calls, context, notes)
        requests = self._recorded([each for each in replays if each.chat], context, notes)
        requests += self._synthetic([each for each in replays if not each.chat], context, notes)
        notes.tell(context)
        if not requests:
            raise ConfigError(f"{self.path} holds no call that fits the model's context")
        return as_sessions(requests, self.max_delay_s, self.time_scale, context)

    def check_run(self, run: Run) -> Iterator[Finding]:
        if not all(isinstance(record.request.prompt, str | Chat) for record in run.records):
            yield from super().check_run(run)

    def _chosen(self, calls: list[Call], context: DatasetContext) -> list[Call]:
        models = sorted({call.model for call in calls} - {""})
        if self.recorded_model is not None:
            calls = [call for call in calls if call.model == self.recorded_model]
            if not calls:
                raise ConfigError(
                    f"dataset.recorded_model: {self.path} has no call to '{self.recorded_model}', only to "
                    f"{', '.join(models) or 'models with no name'}"
                )
        elif len(models) > 1:
            context.note(
                f"the calls to {len(models)} models ({', '.join(models[:5])}) all went to the one that is "
                "measured. To send only one model's, set dataset.recorded_model"
            )
        earliest = set(list(dict.fromkeys(call.conversation for call in calls))[: self.num_prompts])
        return [call for call in calls if call.conversation in earliest]

    def _replays(self, calls: list[Call], context: DatasetContext, notes: RowNotes) -> list[_Replay]:
        """The calls whose prompts are known, or at least their lengths."""
        known = []
        for call in calls:
            chat = self._chat(call, notes)
            if chat and self.messages == "synthetic":
                call, chat = replace(call, input_len=_length(chat.as_text(), context)), None
            if chat or call.input_len:
                known.append((call, chat, self.output_len or _answer_len(call, context)))
            else:
                notes.add(call.span.row, f"left out, as {NO_PROMPT}")
        if not known:
            raise calls[0].span.row.error(
                INPUT_TOKENS[0],
                f"no call can be replayed, as {NO_PROMPT}. Have the instrumentation capture content, or ask "
                "streams for their usage with stream_options.include_usage",
            )
        usual_len = median_low([length for _, _, length in known if length] or [USUAL_OUTPUT_LEN])
        replays = []
        for call, chat, length in known:
            if length is None:  # a limit is often a hundred times what an answer takes
                notes.add(call.span.row, NO_OUTPUT_LEN)
                length = min(usual_len, count_in(call.span, "gen_ai.request.max_tokens") or usual_len)
            replays.append(_Replay(call, chat, self.output_len or scaled(length, self.length_scale)))
        return replays

    def _chat(self, call: Call, notes: RowNotes) -> Chat | None:
        if self.messages == "synthetic" and call.input_len:
            return None
        try:
            return recorded_prompt(call.span)
        except ConfigError as error:
            if not call.input_len and self.messages == "recorded":  # the longest prompts would go missing
                raise ConfigError(
                    f"{error}. The call has no {INPUT_TOKENS[0]} to replay in place of its messages. "
                    "dataset.messages=synthetic leaves such calls out"
                ) from error
            notes.add(call.span.row, UNSENDABLE)
            return None

    def _recorded(self, replays: list[_Replay], context: DatasetContext, notes: RowNotes) -> list[Timed]:
        """With the lengths of the recorded answers, as those are in the prompts that follow."""
        requests, as_text = [], self.tools == "text"
        if self.tools == "auto" and context.is_servers_template and replays:
            as_text = not has_place_for_tools(context.tokenizer)
        for call, chat, output_len in replays:
            assert chat is not None
            if as_text and (chat.tools or any("tool_calls" in message for message in chat.messages)):
                chat = with_tools_as_text(chat)
                notes.add(call.span.row, "tools, their calls and results were sent as ordinary text")
            size = len(chat.as_text().encode(errors="replace"))
            if size < FEWEST_BYTES_A_TOKEN * ((call.input_len or 0) - TEMPLATE_TOKENS):
                notes.add(call.span.row, PARTLY_RECORDED)
            request = Request(
                self._prompt(call, chat),
                output_len,
                prefers_ignore_eos=True,
                id=call.conversation,
                row=call.span.row.given,
                sampling=_sampling(call),
            )
            if fitted := fit_call(request, call.span.row, self.overflow, context, notes):
                requests.append((call, fitted))
        return requests

    def _prompt(self, call: Call, chat: Chat) -> str | Chat:
        """Each text shrinks by itself, so two prompts that began alike still do."""
        messages = [
            message | {"content": text[: scaled(len(text), self.length_scale)]}
            if isinstance(text := message["content"], str)
            else message
            for message in chat.messages
        ]
        if call.is_completion and len(messages) == 1 and not chat.has_images:
            return str(messages[0]["content"])
        return replace(chat, messages=messages)

    def _synthetic(self, replays: list[_Replay], context: DatasetContext, notes: RowNotes) -> list[Timed]:
        if not replays:
            return []
        calls = [replay.call for replay in replays]
        entries = []
        for call, _, output_len in replays:
            notes.add(call.span.row, SYNTHETIC)
            input_len = scaled(call.input_len or 0, self.length_scale)
            entries.append(Entry(call.span.row, input_len, output_len, (), call.conversation))
        fitted = fit_trace(entries, self.overflow, context, INPUT_TOKENS[0])
        by_span = {call.span.key: entry for call, entry in zip(calls, fitted, strict=True)}
        source, requests = self.source(context), []
        for call, (keys, starts) in extending_chunks(calls, self.length_scale):
            if entry := by_span[call.span.key]:
                request = replace(entry, keys=keys).request(source, starts)
                requests.append((call, replace(request, sampling=_sampling(call))))
        return requests


def _answer_len(call: Call, context: DatasetContext) -> int | None:
    if call.output_len is not None:
        return max(1, call.output_len)
    return _length(answer, context) if (answer := recorded_answer(call.span)) else None


def _length(text: str, context: DatasetContext) -> int:
    return max(1, len(context.tokenizer.encode(text, add_special_tokens=False)))


def _sampling(call: Call) -> dict[str, float]:
    """Without what no server takes. Some instrumentations write 0 for a `top_p` that was not set."""
    given = {name: call.span.attributes.get(f"gen_ai.request.{name}") for name in ("temperature", "top_p")}
    row = Row.of(call.span.row.path, call.span.row.place, given)
    temperature, top_p = map(row.number, given)
    sampling = {"temperature": temperature} if temperature is not None and temperature >= 0 else {}
    return sampling | ({"top_p": top_p} if top_p and 0 < top_p <= 1 else {})
