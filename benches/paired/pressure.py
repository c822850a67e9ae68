"""Put a sidecar with default settings in a cgroup of 256Mi, and flood it. It needs root.

It fails if the sidecar is killed, a probe goes unanswered, a quiet caller gets anything but its
answer or a 503, or an answer is wrong.
"""

import argparse
import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from paired import BenchError, cgroup, floods, loopback, messages
from paired.cases import LOOPBACK
from paired.floods import HOLD_SECONDS, Fates
from paired.memory import resident
from paired.messages import BUSY, TINY
from paired.processes import Process, allow_many_files, find_program, unwind_on_signals
from paired.proxies.nearside import build_release
from paired.proxies.nginx import nginx_command
from paired.wrk import Load, Wrk

MIB = 1 << 20
LIMIT = 256 * MIB
SIZES = {"small": 100, "1mb": 1_000_000, "2mib": 2 * MIB}
SETTLE_SECONDS = 5
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Ports:
    files: int
    grpc: int
    deaf: int
    outbound: int
    admin: int
    messages: int
    messages_app: int


@dataclass
class Seen:
    """What a thread of its own sees during a flood."""

    charged: int = 0
    slowest_probe: float = 0
    probes: Fates = field(default_factory=Fates)
    quiet: Fates = field(default_factory=Fates)


def _readers(ports: Ports, scale: int) -> Awaitable[Fates]:
    return floods.many(
        400 * scale,
        lambda _, own: floods.download(own, ports.files, "/2mib", SIZES["2mib"], HOLD_SECONDS),
    )


def _uploads(ports: Ports, scale: int) -> Awaitable[Fates]:
    return floods.many(400 * scale, lambda _, own: floods.upload(own, ports.deaf))


def _streams(ports: Ports, scale: int) -> Awaitable[Fates]:
    return floods.many(10 * scale, lambda _, own: floods.unread_streams(own, ports.grpc, "/2mib"))


def _misses(ports: Ports, scale: int) -> Awaitable[Fates]:
    return floods.many(
        250 * scale,
        lambda n, own: floods.download(own, ports.outbound, f"/1mb?{n}", SIZES["1mb"], 2),
    )


async def _wrk(ports: Ports, scale: int) -> Fates:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="nearside-bench-")))
        wrk = Wrk(_require("wrk"), directory, CORES[0], 500 * scale, "/1mb", {})
        running = wrk.start(stack, ports.files, HOLD_SECONDS, statuses=True)
        load = await asyncio.to_thread(Load.of, running, 4 * HOLD_SECONDS)
    errors = load.socket_errors["read"] + load.socket_errors["write"]
    return +Fates({**load.statuses, "reset": errors})


Flood = Callable[[Ports, int], Awaitable[Fates]]
FLOODS: dict[str, list[Flood]] = {
    "readers": [_readers],
    "uploads": [_uploads],
    "wrk": [_wrk],
    "streams": [_streams],
    "misses": [_misses],
    "busy": [lambda ports, _: messages.run(ports.messages, ports.messages_app, [BUSY])],
    "tiny": [lambda ports, _: messages.run(ports.messages, ports.messages_app, [BUSY, TINY])],
    "all": [_readers, _uploads, _wrk, _streams, _misses],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", metavar="PATH", help="nearside; default: build a release")
    parser.add_argument("--flood", action="append", choices=FLOODS, help="default: each")
    parser.add_argument("--scale", action="append", type=int, help="default: 1 and 10")
    args = parser.parse_args()
    unwind_on_signals()
    allow_many_files()
    has_passed = True
    try:
        binary = str(Path(args.binary).absolute()) if args.binary else build_release()
        for scale in args.scale or [1, 10]:
            for name in args.flood or FLOODS:
                # One stream each, at any scale.
                if scale > 1 and name in ("busy", "tiny"):
                    continue
                print(f"{name} x{scale}: ", end="", flush=True)
                has_passed &= _measure(binary, FLOODS[name], scale)
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0 if has_passed else 1


def _measure(binary: str, chosen: list[Flood], scale: int) -> bool:
    async def flood() -> Fates:
        return sum(await asyncio.gather(*(one(ports, scale) for one in chosen)), Fates())

    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory(prefix="nearside-bench-")))
        limited = stack.enter_context(cgroup.limited_to(LIMIT))
        ports, config = _start_apps(stack, root, scale)
        argv = limited.wrap([binary, "run", "-c", str(config)])
        sidecar = Process(stack, argv, CORES[-1], root / "log")
        sidecar.wait_until(lambda: loopback.is_ok(ports.admin, "/readyz"))
        seen, is_over = Seen(), threading.Event()
        watching = threading.Thread(target=_watch, args=(ports, limited, seen, is_over))
        watching.start()
        try:
            fates = asyncio.run(flood())
        finally:
            is_over.set()
            watching.join()
        sidecar.check_alive()
        peak = resident(sidecar.pid, "VmHWM")
        time.sleep(SETTLE_SECONDS)
        print(
            f"peak {peak / MIB:.0f} MiB resident, {seen.charged / MIB:.0f} with the kernel's; "
            f"{resident(sidecar.pid) / MIB:.0f} afterwards. Flood {dict(fates)}. "
            f"Quiet caller {dict(seen.quiet)}. "
            f"Probes {dict(seen.probes)}, the slowest in {1000 * seen.slowest_probe:.0f} ms"
        )
        is_back = loopback.is_ok(ports.files, "/small")
    is_heard = set(seen.probes) == {"200"} and set(seen.quiet) <= {"200", "503"}
    return is_heard and is_back and "WRONG" not in fates


def _start_apps(stack: ExitStack, root: Path, scale: int) -> tuple[Ports, Path]:
    files, grpc, *own = loopback.free_ports(9)
    ports = Ports(*own)
    for name, size in SIZES.items():
        (root / name).write_bytes(bytes(size))
    server = f"""
        server {{
            listen {LOOPBACK}:{files} backlog=4096;
            listen {LOOPBACK}:{grpc} http2;
            root {root};
            sendfile on;
            # One descriptor for all streams, or it runs out of them and answers 500.
            open_file_cache max=16;
            # Answers a POST with the file too.
            error_page 405 =200 $uri;
        }}
    """
    home = Path(mkdtemp(dir=root))
    argv = nginx_command(_require("nginx"), home, server, sockets=2000 * scale)
    Process(stack, argv, CORES[0], home / "log").wait_until(lambda: loopback.is_ok(files, "/small"))
    # The kernel accepts for it.
    deaf = stack.enter_context(socket.create_server((LOOPBACK, 0), backlog=4096)).getsockname()[1]
    config = root / "nearside.yaml"
    config.write_text(f"""
        version: 1
        admin: {{ listen: "{LOOPBACK}:{ports.admin}" }}
        drain: {{ delay: 0s, timeout: 1s }}
        inbound:
          ports:
            - {{ listen: "{LOOPBACK}:{ports.files}", app: "{LOOPBACK}:{files}" }}
            - {{ listen: "{LOOPBACK}:{ports.grpc}", app: "{LOOPBACK}:{grpc}" }}
            - {{ listen: "{LOOPBACK}:{ports.deaf}", app: "{LOOPBACK}:{deaf}" }}
            - listen: "{LOOPBACK}:{ports.messages}"
              app: "{LOOPBACK}:{ports.messages_app}"
        outbound: {{ listen: "{LOOPBACK}:{ports.outbound}" }}
        services:
          files:
            endpoints: ["{LOOPBACK}:{files}"]
            routes: [{{ match: "GET /1mb", cache: {{ ttl: 1h }} }}]
    """)
    return ports, config


def _watch(ports: Ports, limited: cgroup.Cgroup, seen: Seen, is_over: threading.Event) -> None:
    def status(port: int, path: str) -> str:
        seen.charged = max(seen.charged, limited.charged())
        try:
            return str(loopback.get(port, path).status)
        except BenchError:
            return "failed"

    while not is_over.wait(0.05):
        began = time.monotonic()
        seen.probes[status(ports.admin, "/healthz")] += 1
        seen.slowest_probe = max(seen.slowest_probe, time.monotonic() - began)
        seen.quiet[status(ports.files, "/small")] += 1


def _require(name: str) -> str:
    if program := find_program(name):
        return program
    raise BenchError("this needs nginx and wrk: apt install nginx-light wrk")
