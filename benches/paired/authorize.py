"""What `inbound.authorize` costs: the sidecar's own CPU, and the latency with a real firewall."""

import http.client
import json
import os
import time
from contextlib import ExitStack
from statistics import median

from paired import BenchError, loopback, scenario
from paired.cases import HEADERS, LOOPBACK, MORE_HEADERS, PATH
from paired.origin import Origin
from paired.processes import Process, find_program
from paired.proxies.nearside import REPOSITORY
from paired.usage import CpuTime
from paired.wrk import SCRIPT, Wrk

CONNECTIONS = 64
ROUNDS = 5
ORDER = json.dumps({f"item{at}": f"a pair of socks, size {at}" for at in range(26)})
JSON = {"Content-Type": "application/json"}
REQUESTS = {
    "GET with 2 headers": (HEADERS, ""),
    "GET with 15 headers": (HEADERS | MORE_HEADERS, ""),
    "POST of 1 KB of JSON": (HEADERS | JSON, ORDER),
}

Sidecar = tuple[Process, int]


def main() -> int:
    return scenario.run(__doc__, _measure)


async def _measure(stage: scenario.Stage, seconds: int) -> None:
    nginx, wrk = find_program("nginx"), find_program("wrk")
    if not (nginx and wrk):
        raise BenchError("install nginx, wrk, libnginx-mod-http-modsecurity and modsecurity-crs")
    core = min(os.sched_getaffinity(0))
    with ExitStack() as stack:
        origin = Origin(stack, nginx, stage.root, core, CONNECTIONS)

        def sidecar(url: str) -> Sidecar:
            (port,) = loopback.free_ports(1)
            ports = f'[{{ listen: "{LOOPBACK}:{port}", app: "{LOOPBACK}:{origin.port}" }}]'
            rules = f'[{{ name: waf, url: "{url}", body: 64KiB }}]' if url else "[]"
            return stage.sidecar(
                f"workers: 1\ninbound: {{ ports: {ports}, authorize: {rules} }}"
            ), port

        plain = sidecar("")
        # The origin answers at once under this prefix, so what is left is the sidecar's own work.
        asking = sidecar(f"http://{LOOPBACK}:{origin.port}/customers/small-")
        guarded = sidecar(f"http://{LOOPBACK}:{_start_firewall(stage, nginx)}")
        print(f"{'':<22}{'CPU, over a pass-through':>26}{'added ms':>10}{'with ModSecurity':>18}")
        for name, (headers, body) in REQUESTS.items():
            script = stage.root / "request.lua"
            method = f'wrk.method = "POST"\nwrk.body = [[{body}]]\n' if body else ""
            script.write_text(method + SCRIPT.read_text())
            client = Wrk(wrk, stage.root, core, CONNECTIONS, PATH, headers, script)
            rounds = range(ROUNDS if seconds >= ROUNDS else 1)
            ratio = median(
                _cpu_ratio(client, [asking, plain], origin, seconds // len(rounds)) for _ in rounds
            )
            base, *others = _latencies([plain, asking, guarded], headers, body, 50 * seconds)
            added = [1000 * (own - base) for own in others]
            print(f"{name:<22}{ratio:>26.2f}{added[0]:>10.2f}{added[1]:>18.2f}")


def _start_firewall(stage: scenario.Stage, nginx: str) -> int:
    (port,) = loopback.free_ports(1)
    example = (REPOSITORY / "examples/firewall/nginx.conf").read_text()
    config = stage.root / "firewall.conf"
    config.write_text(example.replace(":8081", f":{port}").replace("/tmp/", f"{stage.root}/"))
    stage.program([nginx, "-e", "stderr", "-g", "master_process off;", "-c", str(config)], port)
    return port


def _cpu_ratio(client: Wrk, pair: list[Sidecar], origin: Origin, seconds: int) -> float:
    """Both run at once on one core, so that the machine's noise falls on both."""
    starts, before = [CpuTime.read([process.pid]) for process, _ in pair], origin.requests()
    loads = client.run([port for _, port in pair], seconds)
    spent = [
        CpuTime.read([own.pid]).ns_since(at) for (own, _), at in zip(pair, starts, strict=True)
    ]
    if any(load.error_statuses or any(load.socket_errors.values()) for load in loads):
        raise BenchError(f"requests failed: {loads}")
    if origin.requests() - before < 2 * loads[0].requests + loads[1].requests:
        raise BenchError("some requests were not asked about")
    return (spent[0] / loads[0].requests) / (spent[1] / loads[1].requests)


def _latencies(
    sidecars: list[Sidecar], headers: dict[str, str], body: str, count: int
) -> list[float]:
    """The median of requests that are sent one at a time, to each sidecar in turn."""
    connections = [http.client.HTTPConnection(LOOPBACK, port) for _, port in sidecars]
    times: list[list[float]] = [[] for _ in sidecars]
    for _ in range(count):
        for connection, own in zip(connections, times, strict=True):
            began = time.perf_counter()
            connection.request("POST" if body else "GET", PATH, body.encode() or None, headers)
            answer = connection.getresponse()
            answer.read()
            own.append(time.perf_counter() - began)
            if answer.status != 200:
                raise BenchError(f"a good request got {answer.status}")
    return [median(own) for own in times]
