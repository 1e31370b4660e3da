"""Makes text of an exact length in tokens. Decoding ids and encoding the text again gives other ids."""

from collections.abc import Callable

from inferlab import Tokenizer

ATTEMPTS = 12
FILLER = " a"  # one token in any vocabulary


def fit_text(text: str, tokens: int, count: Callable[[str], int], tokenizer: Tokenizer) -> str:
    """Cut or pad `text` until `count` gives `tokens`. Only its end changes, so shared prefixes survive."""
    for attempt in range(ATTEMPTS):
        excess = count(text) - tokens
        if excess == 0:
            break
        if excess < 0:
            text += FILLER * -excess
        else:
            # A cut inside a character encodes longer again, so later cuts go deeper and are then padded.
            ids = tokenizer.encode(text, add_special_tokens=False)
            text = tokenizer.decode(ids[: max(0, len(ids) - excess - attempt)])
    return text
