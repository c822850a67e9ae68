"""Whether two workers cost more for sharing a cache or a limit than two processes that do not."""

import os
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from paired import loopback
from paired.cases import HEADERS, LOOPBACK, PATH, SERVICE
from paired.origin import Origin
from paired.scenario import Stage
from paired.usage import CpuTime
from paired.wrk import Load, Wrk

ROUNDS = 7
CORES = sorted(os.sched_getaffinity(0))[:2]


def report(stage: Stage, origin: Origin) -> None:
    app = f'"{LOOPBACK}:{origin.port}"'
    route = f"{{ match: {PATH}, cache: {{ ttl: 1h }} }}"
    for what, config in (
        (
            "one cache entry",
            f"outbound: {{ listen: PORT }}\n"
            f"services: {{ {SERVICE}: {{ endpoints: [{app}], routes: [{route}] }} }}",
        ),
        (
            "one spent limit",
            f"inbound:\n  ports: [{{ listen: PORT, app: {app} }}]\n"
            "  limits: [{ name: a, rate: 1/h }]",
        ),
    ):
        together = _start(stage, config, CORES)
        apart = [_start(stage, config, [core]) for core in CORES]
        ratios = [_cost(stage, [together] * 2) / _cost(stage, apart) for _ in range(ROUNDS)]
        print(
            f"CPU per request, two workers on {what} against two processes: "
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def _start(stage: Stage, config: str, cores: list[int]) -> tuple[int, int]:
    """Its process id and its port. It has a worker on each of the cores."""
    (port,) = loopback.free_ports(1)
    pid = stage.sidecar(
        f"workers: {len(cores)}\n" + config.replace("PORT", f'"{LOOPBACK}:{port}"')
    ).pid
    threads = {
        (thread / "comm").read_text().strip(): int(thread.name)
        for thread in Path(f"/proc/{pid}/task").iterdir()
    }
    for number, core in enumerate(cores):
        os.sched_setaffinity(threads[f"worker-{number}"], [core])
    return pid, port


def _cost(stage: Stage, sidecars: list[tuple[int, int]]) -> float:
    """Each core loads each worker, so that half of all traffic crosses cores either way."""
    pids = list({pid for pid, _ in sidecars})
    start = CpuTime.read(pids)
    with ExitStack() as stack:
        running = [
            Wrk("wrk", Path(mkdtemp(dir=stage.root)), core, 32, PATH, HEADERS).start(stack, port, 1)
            for core, (_, port) in product(CORES, sidecars)
        ]
        requests = sum(Load.of(process, 1).requests for process in running)
    return CpuTime.read(pids).ns_since(start) / requests
