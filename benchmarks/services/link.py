"""A slow network link, as a proxy in this process. Its bandwidth is shared by both directions and all connections."""

import asyncio
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

BYTES_PER_SECOND = 200e6 / 8
ROUND_TRIP = 0.030
_BLOCK = 2**17
_BLOCKS_IN_FLIGHT = 16  # of one connection, as its TCP window
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) /\S* HTTP/1")


class SlowLink:
    """Relays connections to loopback servers. Each block waits for its turn on the link, and then for half a trip."""

    def __init__(self) -> None:
        self.bytes, self.requests = Counter[str](), Counter[str]()
        self._free_at = 0.0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def to(self, name: str, url: str) -> str:
        """Returns the address at which the server is reached through the link."""

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            answers, requests = await asyncio.open_connection("127.0.0.1", urlsplit(url).port, limit=_BLOCK)
            await asyncio.sleep(ROUND_TRIP)  # the handshake
            await asyncio.gather(
                self._carry(f"to {name}", reader, requests), self._carry(f"from {name}", answers, writer)
            )

        listening = asyncio.start_server(relay, "127.0.0.1", 0, limit=_BLOCK)
        server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _carry(self, way: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_BLOCKS_IN_FLIGHT)

        async def send() -> None:
            with suppress(ConnectionError):
                while block := await reader.read(_BLOCK):
                    self.bytes[way] += len(block)
                    self.requests[way] += bool(_REQUEST.match(block))
                    self._free_at = max(self._free_at, time.monotonic()) + len(block) / BYTES_PER_SECOND
                    await in_flight.put((self._free_at + ROUND_TRIP / 2, block))
            await in_flight.put((0, b""))

        sending = asyncio.create_task(send())
        with suppress(ConnectionError):
            while (next_block := await in_flight.get())[1]:
                await asyncio.sleep(next_block[0] - time.monotonic())
                writer.write(next_block[1])
                await writer.drain()
        sending.cancel()
        writer.close()
