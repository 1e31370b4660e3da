"""Images, from files or synthetic. Each becomes a data URL only shortly before it is sent."""

import base64
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from inferlab.plugins.datasets.rows import Row, shown

# Pixels between a synthetic image's random ones. Noise in each would make it far larger than a photo.
DETAIL = 8
LONGEST_SHOWN_PATH = 300  # what is longer is the image itself, in base64


def read_image(row: Row, name: str, given: Any) -> dict[str, Any]:
    """A part of a message, from a URL, a path beside the row's file, or the bytes that Parquet holds."""
    from PIL import Image

    options = {"detail": given["detail"]} if isinstance(given, dict) and given.get("detail") else {}
    if isinstance(given, dict):
        given = given.get("url") or given.get("bytes") or given.get("path")
    if isinstance(given, str) and given.startswith(("data:", "http://", "https://")):
        return {"type": "image_url", "image_url": {"url": given, **options}}
    if not isinstance(given, str | bytes):
        raise row.error(name, f"an image must be a path or a URL, not {shown(given)}")
    source: Path | bytes
    if isinstance(given, str):
        path = unquote(urlsplit(given).path) if given.startswith("file:") else given
        source = (Path(row.path).expanduser().parent / Path(path).expanduser()).absolute()
    else:
        source = given
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as image:
            media_type = image.get_format_mimetype() or "image/png"
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is no whole image of a known format and size"
        what = str(source)[:LONGEST_SHOWN_PATH] if isinstance(source, Path) else "the image"
        raise row.error(name, f"cannot read {what}: {cause}") from error
    return {"type": "image_url", "image_url": {"url": StoredImage(source, media_type), **options}}


@dataclass(frozen=True)
class StoredImage:
    source: Path | bytes
    media_type: str

    def __call__(self) -> str:
        return _data_url(
            self.source.read_bytes() if isinstance(self.source, Path) else self.source, self.media_type
        )


@dataclass(frozen=True)
class SyntheticImage:
    key: int
    width: int
    height: int

    def __call__(self) -> str:
        from PIL import Image

        shape = self.height // DETAIL + 1, self.width // DETAIL + 1, 3
        pixels = np.random.default_rng(self.key).integers(0, 256, shape, np.uint8)
        # Servers keep what they made of an image, and no route empties that. So a corner is new each time.
        pixels[:2, :2] = np.frombuffer(os.urandom(12), np.uint8).reshape(2, 2, 3)
        jpeg = io.BytesIO()
        Image.fromarray(pixels).resize((self.width, self.height), Image.Resampling.BILINEAR).save(
            jpeg, "JPEG"
        )
        return _data_url(jpeg.getvalue(), "image/jpeg")


def _data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"
