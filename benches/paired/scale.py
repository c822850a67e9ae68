"""Measure nearside's footprint, and whether a request costs more as the system grows."""

import asyncio
import os
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from paired import BenchError, grpc_hit, loopback, scenario, workers
from paired.cases import CUSTOMER_HEADER, LOOPBACK, PATH
from paired.origin import Origin
from paired.processes import Process, find_program
from paired.scenario import Client, Stage
from paired.usage import CpuTime, rss_bytes

SCRIPT = Path(__file__).with_name("spread.lua")
LOAD_CORE = min(os.sched_getaffinity(0))
IDLE_CONNECTIONS = 5000
ROUNDS = 5


@dataclass(frozen=True)
class Size:
    services: int = 0
    customers: int = 10
    connections: int = 64


def main() -> int:
    return scenario.run(__doc__, _measure)


async def _measure(stage: Stage, seconds: int) -> None:
    with ExitStack() as stack:
        nginx = find_program("nginx") or "nginx"
        origin = Origin(stack, nginx, stage.root, LOAD_CORE, 1000)
        await _footprint(stage, origin, seconds)
        for what, small, large in (
            ("1,000 services against 10", Size(services=10), Size(services=1000)),
            ("100,000 customers against 10", Size(), Size(customers=100_000)),
            ("640 connections against 64", Size(), Size(connections=640)),
        ):
            ratio = _cost_ratio(stage, origin, (large, small), max(1, seconds // ROUNDS))
            print(f"CPU per request, {what}: {ratio:.2f}")
        ratio = grpc_hit.ratio(stage, origin, LOAD_CORE, max(1, seconds // ROUNDS), ROUNDS)
        print(f"CPU per request, a gRPC hit against a gRPC pass-through: {ratio:.2f}")
        workers.report(stage, origin)


async def _footprint(stage: Stage, origin: Origin, seconds: int) -> None:
    (port,) = loopback.free_ports(1)
    began = time.monotonic()
    sidecar = stage.sidecar(_inbound(port, origin, ""), poll=0.001)
    print(f"ready after {1000 * (time.monotonic() - began):.0f} ms")

    def megabytes() -> float:
        return rss_bytes([sidecar.pid]) / 1e6

    start = CpuTime.read([sidecar.pid])
    await asyncio.sleep(seconds / 4)
    busy = CpuTime.read([sidecar.pid]).ns_since(start) / (seconds / 4 * 1e9)
    print(f"idle: {megabytes():.1f} MB, {busy:.3%} of a core")

    client, began = Client(port), time.monotonic()
    for tick in range(25 * seconds):
        await asyncio.gather(*(client.send(f"GET {PATH}") for _ in range(10)))
        await asyncio.sleep(began + tick / 100 - time.monotonic())
    before = megabytes()
    print(
        f"at {250 * seconds / (time.monotonic() - began):,.0f} requests a second: {before:.1f} MB"
    )

    with ExitStack() as callers:
        for _ in range(IDLE_CONNECTIONS):
            caller = callers.enter_context(socket.create_connection((LOOPBACK, port)))
            caller.sendall(f"GET {PATH} HTTP/1.1\r\nHost: app\r\n\r\n".encode())
            if not caller.recv(4096).startswith(b"HTTP/1.1 200"):
                raise BenchError("a caller got no answer")
        await asyncio.sleep(seconds / 4)
        each = 1000 * (megabytes() - before) / IDLE_CONNECTIONS
        print(f"{IDLE_CONNECTIONS:,} idle connections: {megabytes():.1f} MB, {each:.1f} KB each")
    await asyncio.sleep(seconds / 2)
    print(f"{seconds / 2:.0f} s after they closed: {megabytes():.1f} MB")


def _inbound(port: int, origin: Origin, limits: str) -> str:
    return f"""
        caller: {{ customer: {{ header: {CUSTOMER_HEADER} }} }}
        inbound:
          ports: [{{ listen: "{LOOPBACK}:{port}", app: "{LOOPBACK}:{origin.port}" }}]
          limits: [{limits}]
    """


def _start(stage: Stage, origin: Origin, size: Size) -> tuple[Process, list[str]]:
    """A sidecar, and the arguments with which wrk loads it."""
    (port,) = loopback.free_ports(1)
    # Slow to refill, so that every customer's bucket stays in the table.
    config = _inbound(port, origin, "{ name: a, per: [customer], rate: 1/m, burst: 100000000 }")
    spread = [CUSTOMER_HEADER, "c", str(size.customers)]
    if size.services:
        service = f'{{ endpoints: ["{LOOPBACK}:{origin.port}"], routes: [{{ match: {PATH} }}] }}'
        services = ", ".join(f"s{at + 1}: {service}" for at in range(size.services))
        config = f'outbound: {{ listen: "{LOOPBACK}:{port}" }}\nservices: {{ {services} }}\n'
        spread = ["Host", "s", str(size.services)]
    url = f"http://{LOOPBACK}:{port}{PATH}"
    return stage.sidecar(config), [f"--connections={size.connections}", url, "--", *spread]


def _cost_ratio(stage: Stage, origin: Origin, sizes: tuple[Size, Size], seconds: int) -> float:
    """Both share one core at the same time, as in the comparison with other proxies."""
    pair = [_start(stage, origin, size) for size in sizes]
    wrk = ["wrk", "--threads=1", f"--duration={seconds}s", f"--script={SCRIPT}"]
    ratios = []
    for _ in range(1 + ROUNDS):
        starts = [CpuTime.read([sidecar.pid]) for sidecar, _ in pair]
        with ExitStack() as stack:
            loads = [
                Process(stack, wrk + arguments, LOAD_CORE, stage.root / f"wrk-{at}.log")
                for at, (_, arguments) in enumerate(pair)
            ]
            counts = [load.finish(seconds + 30).split()[-2:] for load in loads]
        if any(errors != "0" for _, errors in counts):
            raise BenchError(f"some requests failed: {counts}")
        large, small = (
            CpuTime.read([sidecar.pid]).ns_since(start) / int(requests)
            for (sidecar, _), start, (requests, _) in zip(pair, starts, counts, strict=True)
        )
        ratios.append(large / small)
    return median(ratios[1:])
