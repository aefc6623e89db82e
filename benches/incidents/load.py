"""An open-loop HTTP load generator with Poisson arrivals. Its coroutines run on one event loop."""

import asyncio
import random
import re
import time

# The share of requests for each route.
PRODUCT_SHARE, SEARCH_SHARE, CHECKOUT_SHARE, TRANSFER_SHARE = 0.5, 0.2, 0.2, 0.1
ROUTES = {
    "GET /products/{id}": PRODUCT_SHARE,
    "GET /search?q={word}": SEARCH_SHARE,
    "POST /carts/{id}/checkout": CHECKOUT_SHARE,
    "POST /accounts/{id}/transfers": TRANSFER_SHARE,
}
SEARCH_WORDS = ("oak", "lamp", "chair", "blue", "rug")
MAX_PENDING_REQUESTS = 200
MAX_RESPONSE_BYTES = 1 << 22
CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class LoadGenerator:
    def __init__(self, port: int, rate: float, seed: str, max_pending_requests: int = MAX_PENDING_REQUESTS) -> None:
        self.port = port
        self.max_pending_requests = max_pending_requests
        self.rate = rate
        self.random = random.Random(seed)
        self.idle_connections: list[Connection] = []
        self.start_times: dict[asyncio.Task[None], float] = {}
        self.success_count = 0
        self.failure_count = 0
        self.is_stopping = False

    def get_oldest_request_age(self) -> float:
        now = time.monotonic()
        return now - min(self.start_times.copy().values(), default=now)

    async def run(self) -> None:
        """Sends requests until `is_stopping`, then closes each connection as it becomes idle."""
        arrival_time = time.monotonic()
        while not self.is_stopping:
            if len(self.start_times) < self.max_pending_requests:
                route = self.random.choices(list(ROUTES), list(ROUTES.values()))[0]
                request_line = route.format(id=self.random.randrange(3000), word=self.random.choice(SEARCH_WORDS))
                task = asyncio.create_task(self.send_request(request_line))
                self.start_times[task] = time.monotonic()
                task.add_done_callback(self.start_times.pop)
            arrival_time += self.random.expovariate(self.rate)
            await asyncio.sleep(arrival_time - time.monotonic())
        if self.start_times:
            await asyncio.wait(list(self.start_times))
        for _, writer in self.idle_connections:
            writer.close()

    async def acquire_connection(self) -> Connection:
        while self.idle_connections:
            reader, writer = self.idle_connections.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        return await asyncio.open_connection("127.0.0.1", self.port, limit=MAX_RESPONSE_BYTES)

    async def send_request(self, request_line: str) -> None:
        try:
            reader, writer = await self.acquire_connection()
            writer.write(f"{request_line} HTTP/1.1\r\nHost: shop\r\nContent-Length: 0\r\n\r\n".encode())
            header = await reader.readuntil(b"\r\n\r\n")
            if length := CONTENT_LENGTH.search(header):
                await reader.readexactly(int(length[1]))
            else:
                await reader.readuntil(b"\r\n0\r\n\r\n")
        except (OSError, asyncio.IncompleteReadError):
            self.failure_count += 1
            return
        self.idle_connections.append((reader, writer))
        if header.startswith(b"HTTP/1.1 200"):
            self.success_count += 1
        else:
            self.failure_count += 1
