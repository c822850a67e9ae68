"""A gRPC server that counts its calls, and a client for it: `serve` or `call ADDRESS`.

An answer is the request's message and how often the server has seen it, as in `tea#2`.
shop.mjs is the same pair in grpc-js, and prints the same.
"""

import json
import queue
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

PATIENCE = 30
# gRPC leaves a message alone if compressing does not shorten it.
PADDING = b" " * 2000

lock = threading.Lock()
seen: Counter[bytes] = Counter()
gates: dict[bytes, threading.Event] = {}


def counted(request: bytes) -> bytes:
    with lock:
        seen[request] += 1
        return b"%s#%d" % (request, seen[request])


def gate(name: bytes) -> threading.Event:
    return gates.setdefault(name, threading.Event())


def get(request: bytes, context: grpc.ServicerContext) -> bytes:
    answer = counted(request)
    context.set_trailing_metadata([("shelf", "top"), ("sum-bin", b"\x00\xff")])
    if request == b"absent":
        context.abort(grpc.StatusCode.NOT_FOUND, f"100% {answer.decode()}")
    if answer in (b"shaky#1", b"shaky#2"):
        context.abort(grpc.StatusCode.UNAVAILABLE, "try again")
    if request == b"slow":
        gate(b"arrived").set()
        gate(b"slow").wait()
    return answer


def listing(request: bytes, _context: grpc.ServicerContext) -> Iterator[bytes]:
    first = counted(request)
    yield first
    gate(first).wait()
    yield b"end"


def open_gate(name: bytes, _context: grpc.ServicerContext) -> bytes:
    gate(name).set()
    return b""


def await_gate(name: bytes, _context: grpc.ServicerContext) -> bytes:
    gate(name).wait()
    return b""


def serve() -> None:
    unary = grpc.unary_unary_rpc_method_handler
    shop = {
        "Get": unary(get),
        "Rename": unary(lambda request, _: counted(request)),
        "List": grpc.unary_stream_rpc_method_handler(listing),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda words, _: map(counted, words)),
    }
    services = {"Shop": shop, "Gate": {"Open": unary(open_gate), "Await": unary(await_gate)}}
    handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    # A level picks gzip only for callers that accept it. `set_compression` does not ask.
    options = [("grpc.default_compression_level", 1)]
    server = grpc.server(ThreadPoolExecutor(8), handlers, options=options)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


def ask(channel: grpc.Channel, message: bytes, timeout: int = PATIENCE) -> str:
    try:
        answer, rpc = channel.unary_unary("/Shop/Get").with_call(message, timeout=timeout)
        text = answer.replace(PADDING, b"+").decode()
    except grpc.RpcError as error:
        rpc, text = error, f"{error.code().name} {error.details()}"
    trailers = dict(rpc.trailing_metadata())
    return f"{text} {trailers.get('shelf')} {trailers.get('sum-bin', b'').hex()}"


def outlast(channel: grpc.Channel) -> None:
    """The server answers only once the deadline of the call that came first has passed."""
    method = channel.unary_unary("/Shop/Get")
    short = method.future(b"slow", timeout=1)
    arrived = channel.unary_unary("/Gate/Await").future(b"arrived", timeout=PATIENCE)
    # On a busy machine the short call may run out before it arrives.
    either = threading.Event()
    for rpc in (short, arrived):
        rpc.add_done_callback(lambda _: either.set())
    either.wait()
    long = method.future(b"slow", timeout=PATIENCE)
    print("short:", short.code().name)
    channel.unary_unary("/Gate/Open")(b"slow", timeout=PATIENCE)
    print("long:", long.result().decode())


def stream(channel: grpc.Channel) -> None:
    """Each message waits for the last to arrive, so one that is held back ends the call."""
    items = channel.unary_stream("/Shop/List")(b"list", timeout=PATIENCE)
    first = next(items)
    channel.unary_unary("/Gate/Open")(first, timeout=PATIENCE)
    print("list:", b" ".join([first, *items]).decode())

    words: queue.Queue[bytes | None] = queue.Queue()
    answers = channel.stream_stream("/Shop/Chat")(iter(words.get, None), timeout=PATIENCE)
    heard = []
    for word in (b"one", b"two"):
        words.put(word)
        heard.append(next(answers))
    words.put(None)
    print("chat:", b" ".join([*heard, *answers]).decode())


def call(address: str) -> None:
    channel = grpc.insecure_channel(address)
    print("first:", ask(channel, b"tea"))
    print("repeat:", ask(channel, b"tea"))
    print("other deadline:", ask(channel, b"tea", 2 * PATIENCE))
    print("other message:", ask(channel, b"jam"))
    channel.unary_unary("/Shop/Rename")(b"rename", timeout=PATIENCE)
    zipping = grpc.insecure_channel(address, compression=grpc.Compression.Gzip)
    for _ in range(2):
        print("after a write:", ask(channel, b"tea"))
        print("absent:", ask(channel, b"absent"))
        print("gzip:", ask(zipping, b"big" + PADDING))
        stream(channel)
    outlast(channel)


def refuse_gzip(address: str) -> None:
    """Asks for one message, first accepting gzip and then not."""
    identity_only = [("grpc.compression_enabled_algorithms_bitset", 1)]
    for options in ([], identity_only):
        print(ask(grpc.insecure_channel(address, options), b"big" + PADDING).split("#")[0])


def retry(address: str) -> None:
    """The server fails the first two tries, and the library makes a third."""
    policy = {
        "maxAttempts": 3,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    config = {"methodConfig": [{"name": [{"service": "Shop"}], "retryPolicy": policy}]}
    channel = grpc.insecure_channel(address, [("grpc.service_config", json.dumps(config))])
    print(ask(channel, b"shaky"), ask(channel, b"shaky"))


if __name__ == "__main__":
    roles = {"serve": serve, "call": call, "refuse-gzip": refuse_gzip, "retry": retry}
    roles[sys.argv[1]](*sys.argv[2:])
