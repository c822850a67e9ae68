"""Measure `until_changed`: how soon a deep write is seen, a hit's CPU, and the load on Redis."""

import asyncio
import os
import random
import re
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from statistics import median

from paired import BenchError, loopback, scenario
from paired.cases import CUSTOMER_HEADER, LOOPBACK, PATH
from paired.origin import Origin
from paired.processes import Process, find_program
from paired.scale import SCRIPT
from paired.scenario import OK, Client, Handler, Stage, milliseconds, serving
from paired.usage import CpuTime

LOAD_CORE = min(os.sched_getaffinity(0))
DEPTH = 5
ROUNDS = 5
FEEDS = 20
LISTENERS = 100
LASTING = "{ ttl: 0s, until_changed: 1h, verify: 0% }"


class Mesh:
    def __init__(self, stage: Stage) -> None:
        program = find_program("redis-server")
        if not program:
            raise BenchError("this needs Redis: apt install redis-server")
        (self.port,) = loopback.free_ports(1)
        argv = [program, "--bind", LOOPBACK, "--port", str(self.port), "--save", ""]
        self.redis = stage.program(argv, self.port)
        self.stage = stage
        (stage.root / "mesh.key").write_text(secrets.token_hex(32))

    def sidecar(self, name: str, sections: Sequence[str]) -> Process:
        common = [
            f"name: {name}",
            f'cluster: {{ redis: "redis://{LOOPBACK}:{self.port}" }}',
            "context: { keys: [{ file: mesh.key }] }",
            f"caller: {{ customer: {{ header: {CUSTOMER_HEADER} }} }}",
        ]
        return self.stage.sidecar("\n".join([*common, *sections]))


def main() -> int:
    return scenario.run(__doc__, _measure)


async def _measure(stage: Stage, seconds: int) -> None:
    await _deep_write(Mesh(stage), seconds)
    with ExitStack() as stack:
        origin = Origin(stack, find_program("nginx") or "nginx", stage.root, LOAD_CORE, 1000)
        await _hit(Mesh(stage), origin, max(1, seconds // ROUNDS))
        await _costs(Mesh(stage), origin, max(1, seconds // 4))


def _inbound(port: int, app: int) -> str:
    return f'inbound: {{ ports: [{{ listen: "{LOOPBACK}:{port}", app: "{LOOPBACK}:{app}" }}] }}'


def _calling(port: int, services: Sequence[tuple[str, int]], cache: str) -> list[str]:
    """The first service has a port of its own, since this script's client sends one Host."""
    route = f"routes: [{{ match: GET /**, share: everyone, cache: {cache} }}]"
    listen = f'listen: "{LOOPBACK}:{port}", '
    return [
        "services:",
        *(
            f'  {name}: {{ {"" if at else listen}endpoints: ["{LOOPBACK}:{inbound}"], {route} }}'
            for at, (name, inbound) in enumerate(services)
        ),
    ]


def _composing(below: Client) -> Handler:
    async def app(head: bytes, writer: asyncio.StreamWriter) -> None:
        trace = b"".join(re.findall(rb"(?im)^trace\w+: .*\n", head)).decode()
        await below.send("GET /", trace)
        writer.write(OK)

    return app


async def _answering(_: bytes, writer: asyncio.StreamWriter) -> None:
    writer.write(OK)


def _is_hit(head: bytes) -> bool:
    # An answer also tells what the caches behind it did.
    return head.rsplit(b"cache-status: ", 1)[-1].startswith(b"nearside; hit")


async def _await_hit(client: Client, line: str) -> None:
    deadline = time.monotonic() + 20
    while not _is_hit(await client.send(line)):
        if time.monotonic() > deadline:
            raise BenchError("an answer never outlasted its ttl")
        await asyncio.sleep(0.01)


async def _deep_write(mesh: Mesh, seconds: int) -> None:
    ports = loopback.free_ports(2 * DEPTH)
    inbounds, outbounds = ports[:DEPTH], ports[DEPTH:]
    async with AsyncExitStack() as apps:
        for at in reversed(range(DEPTH)):
            is_last = at == DEPTH - 1
            handler = _answering if is_last else _composing(Client(outbounds[at + 1]))
            app = await apps.enter_async_context(serving(handler))
            below = [] if is_last else [(f"s{at + 1}", inbounds[at + 1])]
            calls = _calling(outbounds[at + 1], below, LASTING) if below else []
            mesh.sidecar(f"s{at}", [_inbound(inbounds[at], app), *calls])
        mesh.sidecar("top", _calling(outbounds[0], [("s0", inbounds[0])], LASTING))
        await asyncio.sleep(1)

        reader, writer = Client(outbounds[0]), Client(inbounds[-1])
        heard, fresh = [], []
        for _ in range(25 * seconds):
            await _await_hit(reader, "GET /")
            await asyncio.sleep(random.uniform(0, 0.01))
            await writer.send("PUT /elsewhere")
            asked = written = time.monotonic()
            # Each of the caches says whether it missed, and the answer is new only if all did.
            while b"nearside; hit" in await reader.send("GET /"):
                asked = time.monotonic()
                if asked > written + 5:
                    raise BenchError("a write never reached the top")
            heard.append(asked - written)
            fresh.append(time.monotonic() - written)
    for what, times in (("asking for", heard), ("having", fresh)):
        print(
            f"from a write {DEPTH} services deep to {what} a new answer at the top: "
            f"p50 {milliseconds(times, 50):.1f} ms, p99 {milliseconds(times, 99):.1f} ms"
        )


async def _hit(mesh: Mesh, origin: Origin, seconds: int) -> None:
    """Both callers share one core at the same time. The first round only warms them up."""
    (inbound,) = loopback.free_ports(1)
    mesh.sidecar("app", [_inbound(inbound, origin.port)])
    await asyncio.sleep(1)
    for what, verify in (("", ", verify: 0%"), (", with its 1% of verify", "")):
        ports = loopback.free_ports(2)
        caches = (f"{{ ttl: 0s, until_changed: 1h{verify} }}", "{ ttl: 1h }")
        pair = [
            mesh.sidecar("top", _calling(port, [("app", inbound)], cache))
            for port, cache in zip(ports, caches, strict=True)
        ]
        for port in ports:
            await _await_hit(Client(port), f"GET {PATH}")
        ratios = []
        for _ in range(1 + ROUNDS):
            before, starts = origin.requests(), [CpuTime.read([one.pid]) for one in pair]
            counts = _load(mesh.stage, ports, seconds)
            if origin.requests() - before > 0.02 * counts[0] + 20:
                raise BenchError("too few of the calls were hits")
            lasting, plain = (
                CpuTime.read([one.pid]).ns_since(start) / count
                for one, start, count in zip(pair, starts, counts, strict=True)
            )
            ratios.append(lasting / plain)
        print(f"CPU of a hit against a plain one{what}: {median(ratios[1:]):.2f}")


def _load(stage: Stage, ports: Sequence[int], seconds: int) -> list[int]:
    wrk = ["wrk", "--threads=1", "--connections=64", f"--duration={seconds}s", f"--script={SCRIPT}"]
    with ExitStack() as stack:
        loads = [
            Process(
                stack,
                [*wrk, f"http://{LOOPBACK}:{port}{PATH}", "--", CUSTOMER_HEADER, "c", "10"],
                LOAD_CORE,
                stage.root / f"wrk-{port}.log",
            )
            for port in ports
        ]
        counts = [load.finish(seconds + 30).split()[-2:] for load in loads]
    if any(errors != "0" for _, errors in counts):
        raise BenchError(f"some requests failed: {counts}")
    return [int(requests) for requests, _ in counts]


async def _costs(mesh: Mesh, origin: Origin, seconds: int) -> None:
    """What one lease and one write take of Redis and of a caller's sidecar."""
    own_port, shared_port, *inbounds = loopback.free_ports(2 + FEEDS)
    services = [(f"s{at}", port) for at, port in enumerate(inbounds)]
    for name, port in services:
        own = f"services: {{ {name}: {{ writes_affect: customer }} }}"
        mesh.sidecar(name, [_inbound(port, origin.port), own])
    outbound = f'outbound: {{ listen: "{LOOPBACK}:{shared_port}" }}'
    caller = mesh.sidecar("top", [outbound, *_calling(own_port, services, LASTING)])

    async def busy(writes_a_second: int) -> list[float]:
        """The microseconds of CPU that Redis and the caller take in a second."""
        pids, writer = (mesh.redis.pid, caller.pid), Client(inbounds[0])
        starts, began = [CpuTime.read([pid]) for pid in pids], time.monotonic()
        for number in range(writes_a_second * seconds):
            await writer.send(f"PUT /{number}", f"{CUSTOMER_HEADER}: c{number}\r\n")
            await asyncio.sleep(began + number / writes_a_second - time.monotonic())
        await asyncio.sleep(began + seconds - time.monotonic())
        took = time.monotonic() - began
        spent = zip(pids, starts, strict=True)
        return [CpuTime.read([pid]).ns_since(start) / 1e3 / took for pid, start in spent]

    await asyncio.sleep(1)
    idle = await busy(0)
    for name, _ in services:
        loopback.get(shared_port, PATH, {"Host": name})
    await asyncio.sleep(1)
    leasing, writing = await busy(0), await busy(100)
    for at, who in enumerate(("Redis", "a caller")):
        lease = (leasing[at] - idle[at]) / (2 * len(services))
        write = (writing[at] - leasing[at]) / 100
        print(f"CPU of {who}: {lease:.0f} µs to renew a lease, and {write:.0f} µs for a write")
    with ExitStack() as stack:
        # They read nothing, since all that they are sent fits in their sockets.
        for _ in range(LISTENERS):
            listener = stack.enter_context(socket.create_connection((LOOPBACK, mesh.port)))
            listener.sendall(b"SUBSCRIBE nearside:2:{nearside:1:changes:s0}:feed\r\n")
        delivery = ((await busy(100))[0] - writing[0]) / (100 * LISTENERS)
    print(f"CPU of Redis to deliver a message to one more sidecar: {delivery:.1f} µs")
    print(f"CPU of Redis for each provider's sidecar: {idle[0] / len(services):.0f} µs a second")
