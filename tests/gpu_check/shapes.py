"""The models that are timed. Only their shapes are needed, as the weights are random."""

from transformers import T5Config

from support.models import QWEN3_1_7B, TINY, write_model

QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
SHAPES = {"Qwen3-1.7B": QWEN3_1_7B, "Qwen3-8B": QWEN3_8B}
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
TINY_T5 = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 1, "vocab_size": 512}


def write_shape(folder, model, device):
    """On a CPU it is tiny, with room for the stages' prompts."""
    if model == "T5-base":
        T5Config(**TINY_T5 if device == "cpu" else T5_BASE).save_pretrained(folder)
        return folder
    smaller = TINY | {"max_position_embeddings": 4096} if device == "cpu" else {}
    return write_model(folder, "qwen3", with_weights=False, **SHAPES[model] | smaller)
