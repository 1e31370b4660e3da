"""How far the reference strays from itself in bfloat16. It is measured once for a model, and cached."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from statistics import fmean

from inferlab import Progress
from inferlab.engine import cache_folder
from inferlab.plugins.metrics.fidelity.answers import Answer
from inferlab.plugins.metrics.fidelity.reading import read
from inferlab.plugins.metrics.fidelity.references import Reference
from inferlab.plugins.metrics.fidelity.tokens import Vocabulary

ANSWER_TOKENS = 128
FEWEST_DISAGREEMENTS = 10  # with fewer, the margin is mostly chance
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


@dataclass(frozen=True)
class Yardstick:
    """Means over the tokens of the reference's own greedy answers in bfloat16."""

    margin: float
    logit_variance: float  # as it shows in the answers' summed logprobs
    disagreements: int

    @property
    def is_known(self) -> bool:
        return self.disagreements >= FEWEST_DISAGREEMENTS


def yardstick_of(reference: Reference, vocabulary: Vocabulary, progress: Progress) -> Yardstick:
    key = json.dumps([reference.identity, version("inferlab"), TASKS, TOPICS, ANSWER_TOKENS])
    path = cache_folder() / "yardsticks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):
        return Yardstick(**json.loads(path.read_bytes()))
    yardstick = _measure(reference, vocabulary, progress)
    with suppress(OSError):  # it is then measured again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(yardstick)))
    return yardstick


def _measure(reference: Reference, vocabulary: Vocabulary, progress: Progress) -> Yardstick:
    tokenizer = vocabulary.tokenizer
    words = "measuring the yardstick, once for this model. That may take minutes"
    prompts = [
        tokenizer.encode_chat([{"role": "user", "content": text}])
        if tokenizer.has_chat_template
        else tokenizer.encode(f"Question: {text}\nAnswer:")
        for text in (task.format(topic) for topic in TOPICS for task in TASKS)
    ]
    progress(0, words)
    readings = []
    generated = zip(prompts, reference.generate(prompts, ANSWER_TOKENS), strict=True)
    for done, (prompt, (tokens, logprob)) in enumerate(generated):
        progress((1 + done / len(prompts)) / 2, words)
        answer = Answer(done, "", prompt, tokens, len(tokens), beam_logprob=logprob)
        readings += [read(answer, reference, vocabulary)] if tokens else []
    margins = [token.margin for reading in readings for token in reading.tokens]
    squares, exposure = sum(each.beam_error**2 for each in readings), sum(each.exposure for each in readings)
    return Yardstick(fmean(margins or [0]), squares / (exposure or 1), sum(margin > 0 for margin in margins))
