"""What an engine gives in place of a URL, if it only predicts what a server would do."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from inferlab.contracts.findings import Finding
from inferlab.contracts.records import Choice, Record
from inferlab.contracts.requests import Request

if TYPE_CHECKING:
    from inferlab.contracts.engines import Handle
    from inferlab.contracts.run import Run


@dataclass(frozen=True)
class Tokenized:
    """A request as a server would see it."""

    prompt_tokens: int
    blocks: NDArray[np.uint32]  # a hash up to the end of each whole block, of the prompt and then the answer
    answer: Choice  # filler, for a later turn to carry. It is empty if there is none


@dataclass(frozen=True)
class ChatTemplate:
    """The tokens that a server adds to a conversation, for where no tokenizer can show them."""

    opening_tokens: NonNegativeInt = 0
    message_tokens: NonNegativeInt = 0  # for each


@dataclass(frozen=True)
class Simulation:
    """The framework prepares and tokenizes each request, and calls this in place of the client."""

    answer: Callable[[Request, Tokenized], Awaitable[Record]]  # of the replica whose handle has it
    tokenizer: str | None  # to use where the user names none. None: prompts are counted in words
    tokens_per_word: float
    check_run: Callable[["Run"], Iterable[Finding]]  # adds to the verdict of the last load
    # How far a metric of the last load may be off although the steps cost what they should, as a share.
    # None if that is not known.
    own_error: Callable[[str], float | None]
    # Gives the same engine with every cost higher by its error, if the costs have one.
    at_its_slowest: Callable[[], "Handle"] | None
    # Likewise for a seed: its costs lie anywhere within their error, and requests meet in another order.
    by_chance: Callable[[int], "Handle"] | None = None
    chat_template: ChatTemplate = ChatTemplate()
