"""Turns a catalog's items into a model's tokens. A ValueError names the item that the model cannot say."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import numpy as np

from inferlab.engine.requests.catalog_files import Item, name_item
from inferlab.engine.requests.tokenizer import Tokenizer
from inferlab.engine.trie import Trie, build_trie

MAX_ITEM_TOKENS = 1024
MAX_ITEM_CHARACTERS = 16 * MAX_ITEM_TOKENS
# Tokenizing takes some 200 bytes of memory for each character, so it goes a block at a time.
BLOCK_CHARACTERS = 2**16
CODEBOOK = 8192  # ids for each place of a synthetic item


def trie_of(items: list[Item], tokenizer: Tokenizer, vocab_size: int, most_tokens: int = 2**31 - 2) -> Trie:
    ids, lengths = array("i"), array("i")
    with suppress(OverflowError):
        for own in _ids_of_each(items, tokenizer):
            ids.extend(own)
            lengths.append(len(own))
            if len(ids) > most_tokens:
                raise ValueError(f"it has over {most_tokens:,} tokens")
    all_ids, all_lengths = np.frombuffer(ids, np.int32), np.frombuffer(lengths, np.int32)
    # The checks are made on the arrays, as an item at a time would take seconds for each million.
    if (wrong := np.flatnonzero((all_lengths < 1) | (all_lengths > MAX_ITEM_TOKENS))).size:
        index = int(wrong[0])
        fault = f"has {lengths[index]:,} tokens, and an item may have 1 to {MAX_ITEM_TOKENS:,}"
    elif (wrong := np.flatnonzero((all_ids < 0) | (all_ids >= vocab_size))).size:
        index = int(np.searchsorted(all_lengths.cumsum(), wrong[0], side="right"))
        fault = f"holds id {ids[wrong[0]]}, and the model's ids go from 0 to {vocab_size - 1}"
    elif (index := len(lengths)) < len(items):
        fault = f"holds a number past 32 bits, and the model's ids go from 0 to {vocab_size - 1}"
    else:
        return build_trie(all_ids, all_lengths)
    raise ValueError(f"{name_item(index, items[index])} {fault}")


def synthetic_trie(count: int, tokens: int, vocab_size: int) -> Trie:
    """Items like semantic ids, the same ones at every start."""
    generator, size = np.random.default_rng(0), min(CODEBOOK, vocab_size)
    codebooks = (generator.choice(vocab_size, size, replace=False).astype(np.int32) for _ in range(tokens))
    ids = np.column_stack([generator.choice(codebook, count) for codebook in codebooks])
    return build_trie(ids.ravel(), np.full(count, tokens, np.int32))


def _ids_of_each(items: list[Item], tokenizer: Tokenizer) -> Iterator[list[int]]:
    texts, unknown = _ids_of_texts(items, tokenizer), tokenizer.unknown
    unknown_id = tokenizer.id_of(unknown) if unknown else None
    for index, item in enumerate(items):
        if isinstance(item, str):
            if unknown_id in (spelt := next(texts)) and str(unknown) not in item:
                fault = f"has characters that no token spells, and would be {tokenizer.decode(spelt)!r:.80}"
                raise ValueError(f"{name_item(index, item)} {fault}")
            yield spelt
        elif isinstance(item[0], int):
            yield item
        else:
            ids = [tokenizer.id_of(name) for name in item]
            if None in ids:
                fault = f"holds {item[ids.index(None)]!r:.80}, which is none of the tokenizer's tokens"
                raise ValueError(f"{name_item(index, item)} {fault}")
            yield cast(list[int], ids)


def _ids_of_texts(items: list[Item], tokenizer: Tokenizer) -> Iterator[list[int]]:
    block: list[str] = []
    characters = 0
    for index, item in enumerate(items):
        if not isinstance(item, str):
            continue
        if len(item) > MAX_ITEM_CHARACTERS:
            raise ValueError(f"{name_item(index, item)} has over {MAX_ITEM_CHARACTERS:,} characters")
        block.append(item)
        characters += len(item)
        if characters >= BLOCK_CHARACTERS:
            yield from tokenizer.encode_answers(block)
            block, characters = [], 0
    yield from tokenizer.encode_answers(block)
