"""A loaded model of any family."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from inferlab.engine.backends.plain import PlainBackend
from inferlab.engine.cache.attention import SELF_ATTENTION, KvCache
from inferlab.engine.cache.cross_attention import CROSS_ATTENTION, Sources
from inferlab.engine.cache.device import Context
from inferlab.engine.models.config import HEAD, ModelConfig
from inferlab.engine.models.layers.base import Loader
from inferlab.engine.models.stack import LoadedStack
from inferlab.engine.models.weights import MissingWeight, Weights


class Model:
    def __init__(self, config: ModelConfig, backend: PlainBackend, weights: Weights) -> None:
        self.config = config
        self.backend = backend
        load = Loader(backend, weights, config.context_len)
        self._encoder = config.encoder and LoadedStack(config.encoder, load, config.vocab_size)
        self._decoder = LoadedStack(config.decoder, load, config.vocab_size)
        self._can_replay = config.is_static and all(
            layer.uses_only_kernels for layer in config.decoder.layers
        )
        bias = None
        if config.head_bias:
            with suppress(MissingWeight):  # it is then zero
                bias = weights(config.head_bias, (1, config.vocab_size))[0]
        head = weights(HEAD, (config.vocab_size, config.hidden_size))
        self.head = (backend.tied_head if head is self._decoder.embedding else backend.linear)(head, bias)

    def forward(self, token_ids: Tensor, context: Context) -> Tensor:
        """The hidden states that `head` turns into logits: [tokens, hidden_size]."""
        if (sources := context.metadata.get(CROSS_ATTENTION)) and sources.unread:
            metadata = {**context.metadata, CROSS_ATTENTION: self._encode(sources, context)}
            return self._decoder(token_ids, replace(context, metadata=metadata))
        # These two fix the places of all else that the kernels read of the cache.
        in_place = (context.batch.slots, context.batch.trails) if self._can_replay else ()
        return self._decoder(token_ids, context, in_place)

    def _encode(self, sources: Sources, context: Context) -> Sources:
        """The encoder's own KV cache lasts for one layer. So each keeps it in the source's first plane."""
        assert self._encoder and self.config.encoder and sources.unread
        scratch = KvCache([sources.cache.layers[0]] * len(self.config.encoder.blocks), sources.unread)
        own = Context(sources.unread, {SELF_ATTENTION: scratch}, context.cancel)
        return sources._replace(encoded=self._encoder(sources.unread.token_ids, own))
