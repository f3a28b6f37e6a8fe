"""A record's image field reaches no private file or host."""

import random
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pictures import encoded, patch
from support import write_jsonl

from tokenloom import DatasetFactory
from tokenloom.errors import DataError
from tokenloom.tasks.data import images

RED = encoded(patch("red", random.Random(0)), "PNG")
REFUSED = r"line 1: the image .* is not read, since .*`dataset.allow_images_from`"


def read(folder, image, **block):
    files = str(write_jsonl(folder / "a.jsonl", [{"image": image, "caption": "red"}]))
    return list(DatasetFactory.create_dataset({"mode": "vlm", "dataset": {"files": files, **block}}))


@pytest.mark.parametrize(
    "image",
    [
        "../data-private/scan.png",
        "..\\data-private\\scan.png",
        "link.png",
        "linked/scan.png",
        "{private}/scan.png",
        "file://{private}/scan.png",
        "local://{private}/scan.png",
        "simplecache::{private}/scan.png",
        "simplecache::file://{private}/scan.png",
        "memory://scan.png",
    ],
)
def test_a_path_stays_within_the_folders_that_the_recipe_names(tmp_path, image):
    (data := tmp_path / "data").mkdir()
    (private := tmp_path / "data-private").mkdir()
    (private / "scan.png").write_bytes(RED)
    (data / "link.png").symlink_to(private / "scan.png")
    (data / "linked").symlink_to(private)
    image = image.format(private=private)
    for edition in (1, 2):
        with pytest.raises(DataError, match=REFUSED):
            read(data, image, edition=edition)
    assert read(data, image, skip_bad_records=True) == []
    if ":" not in image.removeprefix("file:"):
        assert read(data, image, allow_images_from=str(private)) == read(private, "scan.png") != []


@pytest.fixture
def server(monkeypatch):
    """Gives a server's port and the requests that it gets. Every name and address resolves to that server."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.headers["Host"].partition(":")[0] + self.path)
            _, redirects, target = self.path.partition("?to=")
            self.send_response(302 if redirects else 404 if "gone" in self.path else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(RED)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        answer = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", http.server_address)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer)
        yield http.server_port, requests
        http.shutdown()


def test_a_private_host_is_asked_only_below_a_url_that_the_recipe_names(tmp_path, server):
    port, requests = server
    named = f"http://images.test:{port}/ours"
    for image in (f"http://127.0.0.1:{port}/a", f"HTTP://other.test:{port}/ours/a", "../a", "%2e%2e/a", f"{named}2/a"):
        with pytest.raises(DataError, match=REFUSED):
            read(tmp_path, image, image_folder=named)
    assert requests == []
    assert read(tmp_path, "a?to=b", image_folder=named) == read(tmp_path, f"{named}/a", allow_images_from=named) != []
    with pytest.raises(DataError, match=REFUSED):
        read(tmp_path, f"a?to=http://other.test:{port}/a", image_folder=named)
    assert all(each.startswith("images.test/ours/") for each in requests)
    with pytest.raises(DataError, match="its server answers 404"):
        read(tmp_path, "gone", image_folder=named)


def test_a_public_host_is_read_but_may_not_redirect_to_a_private_one(tmp_path, server, monkeypatch):
    (port, requests), verdicts = server, iter([True, True, False])
    monkeypatch.setattr(images, "is_public", lambda address: next(verdicts))
    assert read(tmp_path, f"http://public.test:{port}/a")
    with pytest.raises(DataError, match=REFUSED):
        read(tmp_path, f"http://public.test:{port}/b?to=/c")
    assert requests == ["public.test/a", "public.test/b?to=/c"]


def test_only_global_addresses_are_public():
    private = "127.0.0.2 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 :: fe80::1%eth0"
    private += " fd00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert not any(map(images.is_public, private.split()))
    assert all(map(images.is_public, ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"]))
