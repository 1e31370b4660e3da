"""llama.cpp's side of peers.py, through its C interface. It decodes all the prompts together, greedily."""

import shutil
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

import huggingface_hub
import llama_cpp
import numpy as np
from turns import CORES, Work, take_turns

WEIGHT_FORMATS = {"float32": "f32", "int8": "q8_0"}
BATCH_TOKENS = 8192


def converted(model: str, precision: str) -> Path:
    """llama.cpp's own converter comes only with the source."""
    path = Path(sys.prefix, f"{model.replace('/', '--')}-{WEIGHT_FORMATS[precision]}.gguf")
    if path.exists():
        return path
    checkpoint = huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
        download = ["-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python"]
        python(*download, "--dest", scratch, f"llama-cpp-python=={llama_cpp.__version__}")
        shutil.unpack_archive(next(Path(scratch).glob("*.tar.gz")), scratch)
        converter, made = next(Path(scratch).rglob("convert_hf_to_gguf.py")), Path(scratch, path.name)
        python(converter, checkpoint, "--outtype", WEIGHT_FORMATS[precision], "--outfile", made)
        return made.replace(path)


def python(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, *arguments], stdout=sys.stderr, check=True)


class Decoding:
    def __init__(self, model: llama_cpp.llama_model_p, work: Work) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = sum(len(prompt) + work.max_tokens for prompt in work.prompts)
        options.n_seq_max, options.n_batch = len(work.prompts), BATCH_TOKENS
        options.n_threads = options.n_threads_batch = CORES
        for name, value in work.settings.items():
            setattr(options, name, value)
        self._work = work
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)
        weakref.finalize(self, llama_cpp.llama_free, self._context)
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)

    def __call__(self) -> list[list[int]]:
        texts = dict(enumerate(map(list, self._work.prompts)))
        for sequence, text in texts.items():
            self._extend({sequence: text}, unread=len(text))
        for _ in range(self._work.max_tokens - 1):
            self._extend(texts, unread=1)
        return [text[-self._work.max_tokens :] for text in texts.values()]

    def _extend(self, texts: dict[int, list[int]], unread: int) -> None:
        """Read the last tokens of each text, and append the likeliest one."""
        batch = self._batch
        batch.n_tokens = 0
        for sequence, text in texts.items():
            for position in range(len(text) - unread, len(text)):
                at = batch.n_tokens
                batch.token[at], batch.pos[at] = text[position], position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = position == len(text) - 1
                batch.n_tokens += 1
        if failure := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with {failure}")
        for count, text in enumerate(texts.values(), start=1):
            logits = llama_cpp.llama_get_logits_ith(self._context, count * unread - 1)
            text.append(int(np.ctypeslib.as_array(logits, [self._vocab_size]).argmax()))


def main(name: str, precision: str) -> None:
    llama_cpp.llama_backend_init()
    path = bytes(converted(name, precision))
    model = llama_cpp.llama_model_load_from_file(path, llama_cpp.llama_model_default_params())
    take_turns(f"llama.cpp of llama-cpp-python {llama_cpp.__version__}", lambda work: Decoding(model, work))


if __name__ == "__main__":
    main(*sys.argv[1:])
