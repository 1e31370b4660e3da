"""How far the reference strays from itself in bfloat16. It is measured once for a model, and cached."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import cycle
from statistics import fmean
from typing import Any

from inferlab import Progress, Tokenizer
from inferlab.engine import cache_folder
from inferlab.plugins.datasets.corpus import read_prose
from inferlab.plugins.metrics.fidelity.answers import FIRST_TOKEN_FIELDS, Answer, Fields
from inferlab.plugins.metrics.fidelity.encoder_decoders import LocalEncoderDecoder
from inferlab.plugins.metrics.fidelity.reading import Reading, read
from inferlab.plugins.metrics.fidelity.references import Reference
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

ANSWER_TOKENS = 128
FEWEST_DISAGREEMENTS = 10  # with fewer, the margin is mostly chance
# A translator seldom hesitates between two tokens, so it gets round after round of passages.
ENOUGH_DISAGREEMENTS, MOST_ROUNDS, ROUND_PASSAGES, PASSAGE_WORDS = 30, 6, 64, 70
TASKS = (
    "Explain {} to someone who has never heard of it.",
    "Write a short story about {}.",
    "Give me some advice on {}, step by step.",
    "Write a Python program that has to do with {}.",
)
TOPICS = (
    *("tides", "a job interview", "compound interest", "baking bread", "the Roman Empire", "sorting a list"),
    *("a long train journey", "vaccines", "prime numbers", "learning the piano", "a rental contract"),
    *("solar panels", "chess", "a birthday party", "volcanoes", "computer networks"),
)
T5_TASKS = tuple(f"translate English to {language}: " for language in ("German", "French", "Romanian"))
# The other rules only forbid tokens, so the raw logprobs that an engine reports are those that it chose by.
GREEDY_WITH_NO_PENALTY = {"beam_width": 1, "repetition_penalty": 1}


@dataclass(frozen=True)
class Yardstick:
    """Means over the tokens of the reference's own greedy answers in bfloat16."""

    margin: float
    logit_variance: float  # as it shows in the answers' summed logprobs
    disagreements: int

    @property
    def is_known(self) -> bool:
        return self.disagreements >= FEWEST_DISAGREEMENTS


def yardstick_of(
    reference: Reference, vocabulary: Vocabulary, progress: Progress, decoding: Fields | None = None
) -> Yardstick:
    """An encoder-decoder answers in the language that `decoding` asks for."""
    fields: Fields = {"temperature": 0}
    if isinstance(reference, LocalEncoderDecoder):
        fields |= GREEDY_WITH_NO_PENALTY | {
            name: value for name, value in (decoding or {}).items() if name in FIRST_TOKEN_FIELDS
        }
        rounds = _rounds_of_passages()
    else:
        rounds = [_questions(vocabulary.tokenizer)]
    key = json.dumps([reference.identity, version("inferlab"), rounds, fields, ANSWER_TOKENS])
    path = cache_folder() / "yardsticks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Yardstick(**json.loads(path.read_bytes()))
    yardstick = _measure(reference, vocabulary, rounds, fields, progress)
    with suppress(OSError):  # it is then measured again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(yardstick)))
    return yardstick


def _rounds_of_passages() -> list[list[Any]]:
    """To translate or to summarize."""
    words, count = read_prose().split(), MOST_ROUNDS * ROUND_PASSAGES
    starts = range(0, len(words), len(words) // count)[:count]
    passages = [task + " ".join(words[at : at + PASSAGE_WORDS]) for task, at in zip(cycle(T5_TASKS), starts)]
    return [passages[first : first + ROUND_PASSAGES] for first in range(0, count, ROUND_PASSAGES)]


def _questions(tokenizer: Tokenizer) -> list[Any]:
    texts = [task.format(topic) for topic in TOPICS for task in TASKS]
    if tokenizer.has_chat_template:
        return [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
    return [tokenizer.encode(f"Question: {text}\nAnswer:") for text in texts]


def _measure(
    reference: Reference, vocabulary: Vocabulary, rounds: list[list[Any]], fields: Fields, progress: Progress
) -> Yardstick:
    readings: list[Reading] = []
    for prompts in rounds:
        readings += _read_own_answers(reference, vocabulary, prompts, fields, progress)
        margins = [token.margin for reading in readings for token in reading.tokens]
        if (disagreements := sum(margin > 0 for margin in margins)) >= ENOUGH_DISAGREEMENTS:
            break
    squares, exposure = sum(each.beam_error**2 for each in readings), sum(each.exposure for each in readings)
    return Yardstick(fmean(margins or [0]), squares / (exposure or 1), disagreements)


def _read_own_answers(
    reference: Reference, vocabulary: Vocabulary, prompts: list[Any], fields: Fields, progress: Progress
) -> list[Reading]:
    words = "measuring the yardstick, once for this model. That may take minutes"
    progress(0, words)
    readings = []
    for done, (prompt, tokens, logprob) in enumerate(reference.generate(prompts, ANSWER_TOKENS, fields)):
        progress((1 + done / len(prompts)) / 2, words)
        answer = Answer(done, "", prompt, tokens, len(tokens), beam_logprob=logprob, decoding=fields)
        readings += [read(answer, reference, vocabulary)] if tokens else []
    return readings
