"""HTTP/2 frame by frame, for benchmarks that must choose what is read."""

import asyncio

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, WINDOW_UPDATE = 0, 1, 3, 4, 8
END_STREAM = ACK = 1
END_HEADERS = 4


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def header_block(fields: dict[str, str]) -> bytes:
    def literal(text: str) -> bytes:
        return bytes([len(text)]) + text.encode()

    return b"".join(b"\0" + literal(name) + literal(value) for name, value in fields.items())


def greeting() -> bytes:
    """A client's, with a connection window that no stream can use up."""
    return PREFACE + frame(SETTINGS, 0, 0) + frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))


def grpc_call(stream: int, path: str) -> bytes:
    fields = {":method": "POST", ":scheme": "http", ":authority": "files", ":path": path}
    block = header_block(fields | {"content-type": "application/grpc"})
    return frame(HEADERS, END_HEADERS, stream, block) + frame(DATA, END_STREAM, stream, bytes(5))


async def read_frame(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> tuple[int, int, int, bytes]:
    """Gives its kind, flags, stream and payload. Settings are acknowledged."""
    head = await reader.readexactly(9)
    payload = await reader.readexactly(int.from_bytes(head[:3]))
    if (head[3], head[4]) == (SETTINGS, 0):
        writer.write(frame(SETTINGS, ACK, 0))
    return head[3], head[4], int.from_bytes(head[5:]), payload
