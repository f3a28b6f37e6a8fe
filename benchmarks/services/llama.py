"""llama.cpp's own server on loopback."""

from contextlib import closing, contextmanager

import httpx

from benchmarks.services.processes import Server, free_ports, require_program

FP32 = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
"""The options with which its KV cache and attention round as little as ours."""


@contextmanager
def llama_server(file, *options, context=512, precision=FP32):
    """Yields a function that posts its keywords to a path, and returns the answer."""
    require_program("llama-server", "llama.cpp")
    (port,) = free_ports(1)
    words = f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -c {context}".split()
    with closing(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)) as client:

        def is_ready():
            try:
                return client.get("/health").is_success
            except httpx.TransportError:
                return False

        with Server(["llama-server", "-m", file, *words, *precision, *options], is_ready):
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
