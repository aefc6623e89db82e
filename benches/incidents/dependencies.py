"""The services' dependencies on loopback: HTTP, a line protocol, DNS, and a port that drops SYN packets."""

import asyncio
import contextlib
import random
import socket
from collections.abc import Awaitable, Callable
from functools import partial

LATENCIES_MS = {"inventory": 4, "carrier": 35, "postal": 3, "database": 2, "dns": 1}
# The DNS server treats names in this zone as a separate dependency, `remote_dns`.
REMOTE_ZONE = "dr"
DNS_ANSWER_LOOPBACK = b"\xc0\x0c\x00\x01\x00\x01\x00\x00\x00\x00\x00\x04\x7f\x00\x00\x01"
Handler = Callable[[str, asyncio.StreamReader], Awaitable[bytes]]


class Dependencies(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self.ports: dict[str, int] = {}
        # Keyed by dependency and client host. DNS has no client host.
        self.extra_latencies_ms: dict[tuple[str, str], float] = {}
        self.servers: list[asyncio.Server] = []
        # One unaccepted connection fills a backlog of 0.
        self.blackhole_listener = socket.create_server(("127.0.0.1", 0), backlog=0)
        self.blackhole_client = socket.create_connection(self.blackhole_listener.getsockname())
        self.ports["blackhole"] = self.blackhole_listener.getsockname()[1]

    async def start(self) -> None:
        handlers: dict[str, Handler] = {
            "inventory": self.handle_http_request,
            "carrier": self.handle_http_request,
            "postal": self.handle_line_request,
            "database": self.handle_line_request,
        }
        for name, handler in handlers.items():
            server = await asyncio.start_server(partial(self.serve_connection, name, handler), "127.0.0.1", 0)
            self.servers.append(server)
            self.ports[name] = server.sockets[0].getsockname()[1]
        loop = asyncio.get_running_loop()
        self.dns_transport, _ = await loop.create_datagram_endpoint(lambda: self, ("127.0.0.1", 53))

    def get_addresses(self) -> dict[str, str]:
        return {f"{name}_address": f"127.0.0.1:{port}" for name, port in self.ports.items()} | {
            "postal_address": f"postal.internal:{self.ports['postal']}",
            "remote_postal_name": f"postal.{REMOTE_ZONE}.internal",
            "remote_postal_address": f"postal.{REMOTE_ZONE}.internal:{self.ports['postal']}",
        }

    def draw_latency(self, name: str, client: str) -> float:
        """Returns a log-normally distributed latency in seconds."""
        median_ms = LATENCIES_MS.get(name, 0) + self.extra_latencies_ms.get((name, client), 0)
        return median_ms / 1000 * random.lognormvariate(0, 0.25)

    async def serve_connection(
        self, name: str, handler: Handler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                writer.write(await handler(name, reader))

    async def handle_http_request(self, name: str, reader: asyncio.StreamReader) -> bytes:
        target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        await asyncio.sleep(self.draw_latency(name, target.partition("client=")[2]))
        return b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 15\r\n\r\n{"quantity":12}'

    async def handle_line_request(self, name: str, reader: asyncio.StreamReader) -> bytes:
        client = (await reader.readuntil(b"\n")).split()[0].decode()
        await asyncio.sleep(self.draw_latency(name, client))
        return b"ok\n"

    def datagram_received(self, data: bytes, address: tuple[str, int]) -> None:
        """Resolves every A query to 127.0.0.1, and answers other queries with no record."""
        question = data[12 : data.index(0, 12) + 5]
        answers = [DNS_ANSWER_LOOPBACK] if question[-4:-2] == b"\x00\x01" else []
        header = data[:2] + b"\x81\x80\x00\x01" + len(answers).to_bytes(2) + bytes(4)
        is_remote = bytes([len(REMOTE_ZONE)]) + REMOTE_ZONE.encode() in question
        latency = self.draw_latency("remote_dns" if is_remote else "dns", "")
        response = b"".join([header, question, *answers])
        asyncio.get_running_loop().call_later(latency, self.dns_transport.sendto, response, address)
