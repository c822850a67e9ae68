"""Runs the producer and the consumer, each with a sidecar, and shows what the consumer is told.

The broker is librdkafka's mock cluster, which speaks Kafka's protocol over real sockets.
"""

import argparse
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.request import ProxyHandler, Request, build_opener

from confluent_kafka import Producer

HERE = Path(__file__).parent
LOCAL = "127.0.0.1"
lookups: Counter[str] = Counter()
plans: dict[str, str] = {}


class Customers(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        customer = self.headers.get("x-customer-id", "nobody")
        lookups[customer] += 1
        self.answer(f"{customer} is on {plans.get(customer, 'free')}")

    def do_POST(self) -> None:
        plans[self.headers["x-customer-id"]] = "gold"
        self.answer("done")

    def answer(self, text: str) -> None:
        self.send_response(200)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        pass


def reserve_port(stack: ExitStack) -> int:
    """Bound and not listening, so that only a server that asks for this very port can have it."""
    held = stack.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((LOCAL, 0))
    return int(held.getsockname()[1])


def await_port(port: int) -> None:
    for _ in range(600):
        with suppress(OSError), socket.create_connection((LOCAL, port)):
            return
        time.sleep(0.05)
    sys.exit(f"nothing listens on port {port}")


def show(stack: ExitStack, nearside: str) -> None:
    def start(command: Sequence[object], **variables: str) -> subprocess.Popen[str]:
        inherited = {
            name: value for name, value in os.environ.items() if "proxy" not in name.lower()
        }
        words, pipe = list(map(str, command)), subprocess.PIPE
        log = subprocess.DEVNULL if command[0] == nearside else None
        process = subprocess.Popen(
            words, env=inherited | variables, stdout=pipe, stderr=log, text=True
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 3})
    address = next(iter(cluster.list_topics("orders", timeout=10).brokers.values()))
    broker = f"--broker={address.host}:{address.port}"
    customers = ThreadingHTTPServer((LOCAL, 0), Customers)
    Thread(target=customers.serve_forever, daemon=True).start()
    front, app, of_producer, of_consumer = ports = [reserve_port(stack) for _ in range(4)]

    sidecar = [nearside, "run", "-c", HERE / "nearside.yaml"]
    mesh = {"MESH_KEY": secrets.token_hex(32), "CUSTOMERS": f"{LOCAL}:{customers.server_port}"}
    ways_in = {"INBOUND": f"{LOCAL}:{front}", "APP": f"{LOCAL}:{app}"}
    start(sidecar, OUTBOUND=f"{LOCAL}:{of_producer}", **ways_in, **mesh)
    start(sidecar, OUTBOUND=f"{LOCAL}:{of_consumer}", **mesh)
    producing = [HERE / "producer.py", f"--port={app}", f"--sidecar={LOCAL}:{of_producer}"]
    start([sys.executable, *producing, broker])
    consumer = start(
        [sys.executable, HERE / "consumer.py", broker, f"--sidecar={LOCAL}:{of_consumer}"]
    )
    for port in ports:
        await_port(port)
    direct = build_opener(ProxyHandler({}))

    def report(what: str) -> None:
        assert consumer.stdout
        print(f"{what + ':':<32}{consumer.stdout.readline().strip()}", flush=True)

    def order(what: str, customer: str, body: bytes) -> None:
        direct.open(Request(f"http://{LOCAL}:{front}/", body, {"x-customer-id": customer})).close()
        report(what)

    def context_of(customer: str, milliseconds: int = 60_000) -> str:
        """No fact outlives the deadline of its call."""
        headers = {
            "host": "customers",
            "x-customer-id": customer,
            "nearside-deadline": str(milliseconds),
        }
        with direct.open(Request(f"http://{LOCAL}:{of_producer}/me", headers=headers)) as answer:
            return str(answer.headers["nearside-context"])

    def send(what: str, context: str, customer: str = "") -> None:
        named = {"x-customer-id": customer} if customer else {}
        cluster.produce("orders", b"", partition=0, headers={"nearside-context": context, **named})
        cluster.flush(10)
        report(what)

    order("an order of acme", "acme", b"shoes")
    order("an order of zeta", "zeta", b"socks")
    print(f"{'lookups that were made:':<32}{dict(lookups)}")
    brief = context_of("acme", 1000)
    time.sleep(1)
    send("an expired context", brief)
    send(
        "a forged context",
        ",".join(own[:-9] + "A" * 9 for own in context_of("acme").split(",")),
        "acme",
    )
    send("acme's context, for zeta", context_of("acme"), "zeta")
    order("an upgrade of acme", "acme", b"upgrade")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nearside", nargs="?", default="nearside", help="the binary")
    for ending in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(ending, lambda *_: sys.exit("the example did not finish"))
    signal.alarm(90)
    with ExitStack() as stack:
        show(stack, parser.parse_args().nearside)


if __name__ == "__main__":
    main()
