"""Tiny encoder-decoders, saved as their families are published, and transformers' answers with them."""

import io
import json
import random
from functools import cache, cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

T5_SMALL = "google-t5/t5-small"
VOCAB_SIZE, CONTEXT = 384, 160
T5 = {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 3, "n_positions": CONTEXT}
T5 |= {
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "decoder_start_token_id": 0,
}
BART = {"d_model": 64, "max_position_embeddings": CONTEXT, "encoder_layers": 3, "decoder_layers": 2}
BART |= {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 64,
}
BART |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
MARIAN = BART | {"eos_token_id": 0, "forced_eos_token_id": 0, "activation_function": "swish"}
MARIAN |= {"pad_token_id": 2, "decoder_start_token_id": 2, "decoder_vocab_size": VOCAB_SIZE}
# The model's type and config, and its tokenizer's class.
FAMILIES = {
    "t5": ("t5", T5, "T5Tokenizer"),
    "flan-t5": (
        "t5",
        T5 | {"feed_forward_proj": "gated-gelu", "num_layers": 3, "num_decoder_layers": 2},
        "T5Tokenizer",
    ),
    "mt5": ("mt5", T5, "T5Tokenizer"),
    "bart": ("bart", BART, "XLMRobertaTokenizer"),
    "mbart": ("mbart", BART | {"scale_embedding": True}, "MBartTokenizer"),
    "mbart-50": ("mbart", BART | {"activation_function": "relu"}, "MBart50Tokenizer"),
    "marian": ("marian", MARIAN | {"scale_embedding": True}, "MarianTokenizer"),
    "m2m100": ("m2m_100", BART, "M2M100Tokenizer"),
    "nllb": ("m2m_100", BART, "NllbTokenizer"),
}
# As bart-large-cnn's.
SUMMARIZER = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
SUMMARIZER |= {"min_length": 6, "max_length": 14, "forced_bos_token_id": 0, "forced_eos_token_id": 2}
OWN_HEAD = ("flan-t5", "mt5")
ONLY_BIN = ("mt5", "marian", "nllb")
SYLLABLES = ["ka", "lo", "mi", "ren", "su", "ta", "ve", "or", "an", "ü"]


def sentence(words, seed=0, syllables=SYLLABLES):
    generator = random.Random(seed)
    return (
        " ".join("".join(generator.choices(syllables, k=generator.randint(1, 3))) for _ in range(words)) + "."
    )


def write_seq2seq(folder, family="bart", *, with_tokenizer=True, **generation):
    """`generation` goes into generation_config.json."""
    folder, (model_type, sizes, tokenizer_class) = Path(folder), FAMILIES[family]
    config = AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE, **sizes)
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(config)
    model.save_pretrained(folder)
    tensors = _telling_weights(model, family)
    (folder / "model.safetensors").unlink()
    if family in ONLY_BIN:  # Marian's are from before PyTorch wrote archives
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=family != "marian")
    else:
        save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    if family == "flan-t5":
        stored = json.loads((folder / "config.json").read_text())
        stored.pop("scale_decoder_outputs", None)
        (folder / "config.json").write_text(json.dumps(stored | {"tie_word_embeddings": False}))
    special = {name: sizes[name] for name in sizes if name.endswith("_token_id")}
    defaults = {"eos_token_id": config.eos_token_id, "pad_token_id": config.pad_token_id} | special
    (folder / "generation_config.json").write_text(json.dumps(defaults | generation))
    if with_tokenizer:
        _write_tokenizer(folder, tokenizer_class)
    return str(folder)


def _telling_weights(model, family):
    """With these an answer depends on its source and on its own tokens, and ends now and then."""
    config, tensors = model.config, model.state_dict()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        elif "relative_attention_bias" in name:
            parameter.data.normal_()
        else:
            is_gentle = any(part in name for part in ("embed", "shared", ".wi_", ".k."))
            gain = 0.3 if name.endswith(".q.weight") else 1 if is_gentle else 2
            parameter.data.normal_(std=gain * parameter.shape[1] ** -0.5)
    if family in OWN_HEAD:
        tensors["lm_head.weight"] = torch.randn_like(tensors["lm_head.weight"]) / 4
    elif family == "t5":
        tensors["decoder.final_layer_norm.weight"] *= 16
    if "final_logits_bias" in tensors:
        tensors["final_logits_bias"].normal_(std=0.3)
    tensors["lm_head.weight"][config.eos_token_id] *= 2.5
    return tensors


@cache
def _pieces(kind, target=False, **special_ids):
    """A SentencePiece model's file."""
    import sentencepiece  # which a GPU's image may lack

    syllables, file = SYLLABLES[::-1][:7] if target else SYLLABLES, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence(12, seed, syllables) for seed in range(200)),
        **{"model_writer": file, "vocab_size": 60, "hard_vocab_limit": False, "model_type": kind},
        **{"minloglevel": 2, "num_threads": 1, **special_ids},
    )
    return file.getvalue()


def _write_tokenizer(folder, tokenizer_class):
    """As in the older checkpoints, there is no tokenizer.json."""

    def vocab(first, *files):
        from sentencepiece import SentencePieceProcessor

        models = [SentencePieceProcessor(model_proto=file) for file in files]
        pieces = sorted({one.id_to_piece(n) for one in models for n in range(3, one.get_piece_size())})
        return json.dumps({piece: n for n, piece in enumerate([*first, *pieces])}).encode()

    if tokenizer_class == "T5Tokenizer":
        files = {"spiece.model": _pieces("unigram", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)}
    elif tokenizer_class == "MarianTokenizer":
        files = {"source.spm": _pieces("unigram"), "target.spm": _pieces("unigram", target=True)}
        files["vocab.json"] = vocab(["</s>", "<unk>", "<pad>", ">>fra<<", ">>spa<<"], *files.values())
    elif tokenizer_class == "M2M100Tokenizer":
        files = {"sentencepiece.bpe.model": _pieces("bpe")}
        files["vocab.json"] = vocab(["<s>", "<pad>", "</s>", "<unk>"], *files.values())
    else:
        files = {
            "sentencepiece.bpe.model": _pieces("bpe" if tokenizer_class == "NllbTokenizer" else "unigram")
        }
    config = {"tokenizer_class": tokenizer_class}
    if tokenizer_class == "NllbTokenizer":
        config["additional_special_tokens"] = ["deu_Latn", "eng_Latn", "ron_Latn", "zho_Hans"]
    files["tokenizer_config.json"] = json.dumps(config).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)


class Seq2SeqReference:
    """transformers alone, one source at a time."""

    def __init__(self, model):
        self.model = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
        self.config = GenerationConfig.from_pretrained(model)
        self._name = model

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self._name)

    @torch.inference_mode()
    def generate(self, source, **settings):
        """Each answer's ids up to its EOS, and its score if it is a beam."""
        ids = torch.tensor([self.tokenizer(source).input_ids if isinstance(source, str) else source])
        found = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        eos, rows = self.config.eos_token_id, found.sequences[:, 1:].tolist()
        scores = found.sequences_scores.tolist() if hasattr(found, "sequences_scores") else [None] * len(rows)
        return [
            (row[: row.index(eos)] if eos in row else row, score)
            for row, score in zip(rows, scores, strict=True)
        ]

    @torch.inference_mode()
    def logprobs(self, source, decoder_ids):
        """Of the whole vocabulary, after each of the decoder's ids."""
        found = self.model(torch.tensor([source]), decoder_input_ids=torch.tensor([decoder_ids]))
        return found.logits[0].log_softmax(-1)

    def sum_of(self, source, answer, first_ids=()):
        prompt = [self.config.decoder_start_token_id, *first_ids]
        rows = self.logprobs(source, [*prompt, *answer])[len(prompt) - 1 :]
        return float(rows[range(len(answer)), answer].sum())

    def without_eos(self, ids):
        return ids[:-1] if ids[-1:] == [self.config.eos_token_id] else ids
