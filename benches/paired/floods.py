"""Callers that make a proxy hold memory. Each checks the answer that it gets in the end."""

import asyncio
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

from paired import http2
from paired.cases import LOOPBACK

HOLD_SECONDS = 6
STREAMS_A_CONNECTION = 100
UPLOAD = bytes(2 << 20)

# How many requests were answered whole, refused with 503, and so on.
Fates = Counter[str]


async def many(count: int, one: Callable[[int, socket.socket], Awaitable[Fates]]) -> Fates:
    async def guarded(number: int) -> Fates:
        with socket.socket() as own:
            own.setblocking(False)
            try:
                return await one(number, own)
            except OSError:
                return Fates(["reset"])

    return sum(await asyncio.gather(*map(guarded, range(count))), Fates())


async def download(own: socket.socket, port: int, target: str, size: int, pause: float) -> Fates:
    loop = asyncio.get_running_loop()
    await loop.sock_connect(own, (LOOPBACK, port))
    await loop.sock_sendall(own, f"GET {target} HTTP/1.1\r\nHost: files\r\n\r\n".encode())
    await asyncio.sleep(pause)
    start = b""
    while b"\r\n\r\n" not in start:
        if not (piece := await loop.sock_recv(own, 4096)):
            return Fates(["unanswered"])
        start += piece
    head, _, body = start.partition(b"\r\n\r\n")
    if (status := head.split()[1].decode()) != "200":
        return Fates([status])
    if f"content-length: {size}".encode() not in head.lower():
        return Fates(["WRONG"])
    left = size - len(body)
    while left > 0 and (piece := await loop.sock_recv(own, 256 << 10)):
        left -= len(piece)
    return Fates(["whole" if left == 0 else "visibly cut"])


async def upload(own: socket.socket, port: int) -> Fates:
    """Sends more than an app that reads nothing can take, and then gives up."""
    loop = asyncio.get_running_loop()
    await loop.sock_connect(own, (LOOPBACK, port))
    head = f"POST / HTTP/1.1\r\nHost: deaf\r\nContent-Length: {16 * len(UPLOAD)}\r\n\r\n"
    await loop.sock_sendall(own, head.encode())
    sending = asyncio.create_task(loop.sock_sendall(own, UPLOAD))
    try:
        answer = await asyncio.wait_for(loop.sock_recv(own, 4096), HOLD_SECONDS)
        return Fates([answer.split()[1].decode() if answer else "unanswered"])
    except TimeoutError:
        return Fates(["held"])
    finally:
        sending.cancel()
        with suppress(OSError, asyncio.CancelledError):
            await sending
        own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(8, "little"))


async def unread_streams(own: socket.socket, port: int, path: str) -> Fates:
    """Starts gRPC calls on one connection, and gives none of them more than its first window."""
    loop = asyncio.get_running_loop()
    await loop.sock_connect(own, (LOOPBACK, port))
    reader, writer = await asyncio.open_connection(sock=own)
    fates = dict.fromkeys(range(1, 2 * STREAMS_A_CONNECTION, 2), "waiting")
    writer.write(http2.greeting() + b"".join(http2.grpc_call(stream, path) for stream in fates))
    try:
        async with asyncio.timeout(HOLD_SECONDS):
            while True:
                kind, flags, stream, _ = await http2.read_frame(reader, writer)
                if kind in (http2.HEADERS, http2.DATA) and flags & http2.END_STREAM:
                    # No answer fits in a window, so an end is right only as a refusal.
                    fates[stream] = "503" if fates[stream] == "waiting" else "WRONG"
                elif kind == http2.HEADERS:
                    fates[stream] = "held"
                elif kind == http2.RESET and fates[stream] != "503":
                    fates[stream] = "reset"
    except TimeoutError:
        pass
    except (EOFError, OSError):
        fates = {stream: fate if fate == "503" else "reset" for stream, fate in fates.items()}
    writer.transport.abort()
    # The transport closes the socket on the loop's next turn.
    await asyncio.sleep(0)
    return Fates(fates.values())
