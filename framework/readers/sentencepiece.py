"""Gives Marian's and M2M100's tokenizers, which only SentencePiece can run, the interface of all others."""

from copy import deepcopy
from typing import Any


def backend_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` of one that transformers has loaded, or what stands in for it."""
    return tokenizer.backend_tokenizer if hasattr(tokenizer, "backend_tokenizer") else PieceBackend(tokenizer)


def target_backend_of(tokenizer: Any) -> Any:
    """The same for the text of answers, which Marian splits by another model than that of sources."""
    if hasattr(tokenizer, "spm_target"):
        tokenizer = deepcopy(tokenizer)
        tokenizer._switch_to_target_mode()
    return backend_of(tokenizer)


class PieceBackend:
    """SentencePiece splits a text, and a `tokenizers.Tokenizer` of whole pieces does all the rest."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer, decoders, models, processors

        if getattr(tokenizer, "separate_vocabs", False):
            raise ValueError(
                "its sources and its answers have different vocabularies, which is not supported"
            )
        self._split = tokenizer.tokenize
        languages = getattr(tokenizer, "lang_token_to_id", {})
        vocab = tokenizer.get_vocab() | languages
        self._pieces = Tokenizer(models.WordLevel(vocab, tokenizer.unk_token))
        self._pieces.decoder = decoders.Metaspace()
        self._pieces.add_special_tokens([*tokenizer.all_special_tokens, *languages])
        frame = tokenizer.build_inputs_with_special_tokens([-1])
        self._pieces.post_processor = processors.TemplateProcessing(
            single=["$A" if token_id < 0 else self._pieces.id_to_token(token_id) for token_id in frame],
            special_tokens=[(self._pieces.id_to_token(one), one) for one in set(frame) - {-1}],
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> Any:
        return self._pieces.encode(
            self._split(text), is_pretokenized=True, add_special_tokens=add_special_tokens
        )

    def encode_batch_fast(self, texts: list[str], add_special_tokens: bool = True) -> list[Any]:
        return [self.encode(text, add_special_tokens) for text in texts]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_pieces"], name)
