"""A gRPC stream of 20-byte messages that nobody reads, on one connection with a busy stream."""

import asyncio
from contextlib import suppress

from paired import http2
from paired.cases import LOOPBACK
from paired.floods import HOLD_SECONDS, Fates

BUSY, TINY = 1, 3
SIZES = {BUSY: 8000, TINY: 20}
INITIAL_WINDOW_SIZE = (4).to_bytes(2)


async def run(port: int, app_port: int, streams: list[int]) -> Fates:
    """Reads only the busy stream."""
    async with await asyncio.start_server(_serve, LOOPBACK, app_port):
        reader, writer = await asyncio.open_connection(LOOPBACK, port)
        writer.write(http2.greeting() + b"".join(http2.grpc_call(n, "/a/b") for n in streams))
        fates = dict.fromkeys(streams, "waiting")
        with suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                while True:
                    kind, _, stream, payload = await http2.read_frame(reader, writer)
                    if kind == http2.DATA:
                        fates[stream] = "read" if stream == BUSY else "held"
                    if kind == http2.DATA and stream == BUSY and payload:
                        credit = len(payload).to_bytes(4)
                        for owner in (0, BUSY):
                            writer.write(http2.frame(http2.WINDOW_UPDATE, 0, owner, credit))
        writer.transport.abort()
        return Fates(fates.values())


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Sends a message on each stream in turn, for as long as the busy one has credit."""
    first_window, credit = 65535, dict[int, int]()
    head = http2.header_block({":status": "200", "content-type": "application/grpc"})
    with suppress(OSError, EOFError, asyncio.CancelledError):
        await reader.readexactly(len(http2.PREFACE))
        writer.write(http2.frame(http2.SETTINGS, 0, 0))
        while True:
            kind, _, stream, payload = await http2.read_frame(reader, writer)
            if kind == http2.SETTINGS:
                for at in range(0, len(payload), 6):
                    if payload[at : at + 2] == INITIAL_WINDOW_SIZE:
                        first_window = int.from_bytes(payload[at + 2 : at + 6])
            elif kind == http2.HEADERS:
                credit[stream] = first_window
                writer.write(http2.frame(http2.HEADERS, http2.END_HEADERS, stream, head))
            elif kind == http2.WINDOW_UPDATE and stream in credit:
                credit[stream] += int.from_bytes(payload)
            while credit.get(BUSY, 0) >= SIZES[BUSY] + 5 and not writer.is_closing():
                for own, size in SIZES.items():
                    if credit.get(own, 0) >= size + 5:
                        credit[own] -= size + 5
                        writer.write(
                            http2.frame(http2.DATA, 0, own, size.to_bytes(5) + bytes(size))
                        )
    writer.close()
