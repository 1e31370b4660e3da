"""An engine whose core says what a test tells it to, and a SentencePiece model for it."""

import string
import threading
from contextlib import contextmanager
from unittest import mock

from transformers import LlamaTokenizer

from inferlab.engine import LLM
from inferlab.engine.jobs import Setup, Stats, Update
from support.models import write_model

WORDS = ["▁the", "▁cat", "▁sat"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ mood }}{% endif %}"
)


def write_sentencepiece_model(folder):
    """As Llama 2's tokenizer: a start token (1), a space before the text, and bytes for what it lacks."""
    write_model(folder)
    parts = [word[:length] for word in WORDS for length in range(2, len(word) + 1)]
    tokens = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *string.ascii_letters,
        *parts,
    ]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(
        vocab=vocab, merges=[(part[:-1], part[-1]) for part in parts], add_bos_token=True
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


class ScriptedCore:
    """Answers every job with `script`, a token a step, while `gate` is open. It raises what is no id."""

    setup = Setup(1024, 512, "cpu", "none", "scripted", "float32", "random", notes=("this core is a script",))

    def __init__(self):
        self.script = []
        self.gate = threading.Event()
        self.gate.set()
        self.jobs = {}

    def check(self, job):
        pass

    def room(self, prompt_len, width):
        return self.setup.context_len - prompt_len

    def add(self, job):
        self.jobs[job.id] = job, 0

    def end(self, job_id, choice=None):
        self.jobs.pop(job_id, None)

    def busy(self):
        return bool(self.jobs)

    def schedule(self):
        pass

    def run(self, step, aborted):
        return self.gate.wait(0.005)

    def update(self, is_open):
        if not is_open:
            return []
        updates = []
        for job, count in list(self.jobs.values()):
            if isinstance(token := self.script[count], Exception):
                raise token
            last = count + 1 == min(job.max_tokens, len(self.script))
            reason = "stop" if token in job.stop_ids else "length" if last else None
            updates.append(Update(job.id, 0, [token], reason))
            self.jobs[job.id] = job, count + 1
            if reason:
                del self.jobs[job.id]
        return updates

    def stats(self):
        return Stats(waiting=len(self.jobs))


@contextmanager
def scripted(model):
    core = ScriptedCore()
    with mock.patch("inferlab.engine.llm._build_core", return_value=core):
        llm = LLM(model)
    with llm:
        yield llm, core
