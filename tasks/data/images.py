"""Loads the image that a record gives: by a path, a URL, a `data:` URL or its bytes. Its content tells its format.

A record cannot reach a private file or host: only the places that the recipe names and public web servers are read.
"""

import base64
import io
import ipaddress
import os
import posixpath
import socket
import ssl
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.errors import TokenloomError
from tokenloom.redaction import redacted
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.files import is_local, read_file
from tokenloom.tasks.data.globs import fixed_depth

MAX_IMAGE_BYTES = 50_000_000
MAX_IMAGE_PIXELS = 64_000_000

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others would start a program
_IMAGE_FORMS = 'An image is a path, a URL, data:image/png;base64,..., or {"bytes": ...}.'
_WEB = ("http://", "https://")
_REDIRECTS = 10
_SILENCE_SECONDS = 30
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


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
        return name, read_file(url, limit) if origins is None else _read_within(url, origins, limit)
    except ForbiddenImage as error:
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


# Where an image may lie


def origins_of(block: DatasetBlock, file: DataFile) -> list[str]:
    """Returns the folders and URLs below which a file's records may name others."""
    named = ["/".join(glob.split("/")[: fixed_depth(glob)]) for glob in block.files or ()]
    own = file.url.removesuffix(file.name) if block.hub else posixpath.dirname(file.url)
    return [own or ".", *filter(None, (block.image_folder, *named, *(block.allow_images_from or ())))]


def _read_within(url: str, origins: Sequence[str], limit: int) -> bytes:
    """Returns up to `limit` bytes of a file that lies below one of the origins, or on a public web server."""
    if url.lower().startswith(_WEB):
        return _download(url, origins, limit)
    path = _plain(url)
    if "::" in path or not _is_within(path, origins):  # with `::`, fsspec opens what follows it
        raise ForbiddenImage("it lies outside the data's folder")
    return read_file(path, limit)


def _plain(url: str) -> str:
    """Returns where a URL leads, without links and `..`."""
    if is_local(url := url.removeprefix("file://")):
        return os.path.realpath(url)
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath('/' + path.lstrip('/'))}"


def _is_within(plain: str, origins: Sequence[str]) -> bool:
    return any(f"{plain}/".startswith(f"{_plain(origin).rstrip('/')}/") for origin in origins)


def _download(url: str, origins: Sequence[str], limit: int) -> bytes:
    """Follows each redirect itself, and connects to the address that it has checked, which a name may not keep."""
    import httpx

    try:
        named, target = [unquote(str(httpx.URL(each))) for each in origins if each.startswith(_WEB)], httpx.URL(url)
        for _ in range(_REDIRECTS):
            host = target.raw_host.decode()
            found = [str(each[4][0]) for each in socket.getaddrinfo(host, target.port, type=socket.SOCK_STREAM)]
            if not (all(map(is_public, found)) or _is_within(_plain(unquote(str(target))), named)):
                raise ForbiddenImage(f"{host} is not a public host")
            address = min(found, key=lambda each: ":" in each)  # not every machine has a route for IPv6
            with httpx.Client(verify=_certificates(), trust_env=False, timeout=_SILENCE_SECONDS) as client:
                request = client.build_request("GET", target, extensions={"sni_hostname": host})
                request.url = target.copy_with(host=address)
                response = client.send(request, stream=True)
                if response.is_success:
                    return next(response.iter_bytes(limit), b"")
                if not response.has_redirect_location:
                    raise OSError(f"its server answers {response.status_code}")
                target = target.join(response.headers["location"])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(str(error) or type(error).__name__) from None
    raise OSError("its server keeps redirecting")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip.sixtofour or (ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip)
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
