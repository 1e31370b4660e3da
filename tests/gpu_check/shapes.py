"""The models that are timed. Only their shapes are needed, as the weights are random."""

from support.models import QWEN3_1_7B, TINY, write_model

QWEN3_8B = QWEN3_1_7B | {
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
SHAPES = {"Qwen3-1.7B": QWEN3_1_7B, "Qwen3-8B": QWEN3_8B}


def write_shape(folder, model, device):
    """On a CPU it is tiny, with room for the stages' prompts."""
    smaller = TINY | {"max_position_embeddings": 4096} if device == "cpu" else {}
    return write_model(folder, "qwen3", with_weights=False, **SHAPES[model] | smaller)
