"""Writes model folders that need no download: random weights and a generated tokenizer.

python -m support.models FOLDER           Qwen3-1.7B's shape, for engine.weights=random
python -m support.models FOLDER qwen3_5   Qwen3.5-0.8B's
"""

import itertools
import json
import string
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the least that the kernels take at every vector width
    "vocab_size": 512,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # wide enough that rounding seldom decides between two tokens
}
QWEN3_1_7B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}
TINY_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,  # so that beams fold their trails every 8 steps
}
QWEN3_5_0_8B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}


def write_hybrid_model(folder, **shape):
    return write_model(folder, "qwen3_5_text", **TINY_HYBRID | shape)


def write_model(folder, model_type="llama", *, with_weights=True, **shape):
    """Write a tiny model, or one of another `shape`, and return its folder's name."""
    config = AutoConfig.for_model(
        model_type, **{**TINY, "bos_token_id": 1, "eos_token_id": END_ID, "pad_token_id": 0, **shape}
    )
    config.save_pretrained(folder)
    generated_tokenizer(config.vocab_size).save_pretrained(folder)
    if with_weights:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # decays so slow that a state remembers the whole prompt
                parameter.data.fill_(-5)
            if parameter.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mix-up
                parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return str(folder)


def generated_tokenizer(vocab_size, alphabet=None):
    """A byte-level BPE whose longer tokens are a space and a few letters."""
    tokens = SPECIAL_TOKENS + sorted(alphabet or pre_tokenizers.ByteLevel.alphabet())
    words = (
        "Ġ" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    merged = list(itertools.islice(words, vocab_size - len(tokens)))
    vocab = {token: index for index, token in enumerate(tokens + merged)}
    tokenizer = Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in merged]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=SPECIAL_TOKENS[END_ID],
        pad_token=SPECIAL_TOKENS[0],
        chat_template=CHAT_TEMPLATE,
    )


def write_llama2_tokenizer(folder):
    """As Llama 2's was saved. Its file puts a space after each special token, and transformers does not."""
    letters = [*string.ascii_letters, *"[]/"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    vocab = {token: index for index, token in enumerate([*tokens, *(f"▁{letter}" for letter in letters)])}
    merges = [("▁", letter) for letter in letters]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.save(f"{folder}/tokenizer.json")
    named = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(named))
    Path(folder, "chat_template.jinja").write_text("<s>\n[INST] {{ messages[0].content }} [/INST]")


if __name__ == "__main__":
    family, sizes = ("qwen3_5_text", QWEN3_5_0_8B) if sys.argv[2:] == ["qwen3_5"] else ("qwen3", QWEN3_1_7B)
    write_model(sys.argv[1], family, with_weights=False, **sizes)
