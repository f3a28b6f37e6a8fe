"""Loads the image that a record gives: by a path, a URL, a `data:` URL or its bytes. Its content tells its format."""

import base64
import io
import posixpath
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import TokenloomError
from tokenloom.redaction import redacted
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.files import read_file
from tokenloom.tasks.data.origins import NotAllowed, read_within

MAX_IMAGE_BYTES = 50_000_000
MAX_IMAGE_PIXELS = 64_000_000

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others would start a program
_IMAGE_FORMS = 'An image is a path, a URL, data:image/png;base64,..., or {"bytes": ...}.'


class BadImage(BadRecord):
    reason = "missing or broken image"


class ForbiddenImage(BadRecord):
    reason = "image from a place that is not allowed"


@dataclass(frozen=True)
class Image:
    width: int
    height: int
    rgb: bytes = field(repr=False)

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """[height, width, 3]"""
        return np.frombuffer(self.rgb, np.uint8).reshape(self.height, self.width, 3)


def load_image(given: Any, folder: str, side: int | None, origins: Sequence[str] | None = None) -> Image:
    """Returns the image that a record gives, upright and scaled to the square.

    A relative path starts at `folder`. Unless `origins` is None, only those and public web servers are read.
    """
    name, data = _image_bytes(given, folder, origins)
    if len(data) > MAX_IMAGE_BYTES:
        raise BadImage(f"{name} is over the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
    return _decode_image(name, data, side)


def _image_bytes(given: Any, folder: str, origins: Sequence[str] | None) -> tuple[str, bytes]:
    if isinstance(given, dict):  # as `datasets` and chat APIs write it
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, bytes):
        return "the embedded image", given
    if not isinstance(given, str) or not given.strip():
        raise BadImage(f"an image is given as {given!r:.40}. {_IMAGE_FORMS}")
    if given.startswith("data:"):
        try:
            return "the embedded image", base64.b64decode(given.rpartition(",")[2])
        except ValueError as error:
            raise BadImage(f"the embedded image is not base64 ({error}). {_IMAGE_FORMS}") from None
    url = given if "://" in given else posixpath.join(folder, given.replace("\\", "/"))
    name, limit = f"the image {url.partition('?')[0]}", MAX_IMAGE_BYTES + 1
    try:
        return name, read_file(url, limit) if origins is None else read_within(url, origins, limit)
    except NotAllowed as error:
        raise ForbiddenImage(
            redacted(f"{name:.300} is not read, since {error}.") + " If you trust the data, add that folder or URL to "
            "`dataset.allow_images_from`."
        ) from None
    except TokenloomError:  # the server's fault or the user's access, and not this record's
        raise
    except (OSError, ValueError, ImportError) as error:
        cause = "there is no such file" if isinstance(error, FileNotFoundError) else f"{error}".rstrip(".")[:200]
        raise BadImage(
            redacted(f"the image {url[:300]} cannot be read: {cause}.") + " A relative path starts at the data file's "
            "folder, or at `dataset.image_folder`, and base64 needs `data:;base64,` before it."
        ) from None


def _decode_image(name: str, data: bytes, side: int | None) -> Image:
    import PIL.Image
    import PIL.ImageOps

    warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # our own limit is lower
    try:
        opened = PIL.Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if opened.width * opened.height > MAX_IMAGE_PIXELS:
            raise PIL.Image.DecompressionBombError
        image = PIL.ImageOps.exif_transpose(opened)
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"{name} has over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"{name} is not a PNG, JPEG, WebP, GIF, BMP or TIFF. Convert it to one of those.") from None
    except Exception as error:  # each decoder has errors of its own
        raise BadImage(f"{name} is damaged ({error}). Replace it.") from None
    if image.mode in ("I", "F"):
        raise BadImage(f"{name} has signed or 32-bit pixels, of no known range. Convert it to 8 or 16 bits.")
    if image.mode.startswith("I"):  # converting would clip 16 bits of grey, not scale them
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB").resize((side, side) if side else image.size, PIL.Image.Resampling.BICUBIC)
    return Image(*image.size, image.tobytes())
