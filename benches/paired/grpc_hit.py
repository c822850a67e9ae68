"""Compare the CPU time of a gRPC call that the cache answers with one that passes through."""

from statistics import median

from paired import BenchError, checks, loopback
from paired.cases import GRPC_PATH, LOOPBACK, SERVICE, Case
from paired.h2load import H2load
from paired.origin import Origin
from paired.scenario import Stage
from paired.usage import CpuTime

CONNECTIONS = 64
CACHED = f"{{ match: POST {GRPC_PATH}, read_only: true, cache: {{ ttl: 1h }} }}"


def ratio(stage: Stage, origin: Origin, load_core: int, seconds: int, rounds: int) -> float:
    """Both sidecars share one core at the same time. The first round only warms them up."""
    ports = loopback.free_ports(2)
    pair = [
        stage.sidecar(f"""
            outbound: {{ listen: "{LOOPBACK}:{port}" }}
            services:
              {SERVICE}: {{ endpoints: ["{LOOPBACK}:{origin.http2_port}"], routes: [{routes}] }}
        """)
        for port, routes in zip(ports, (CACHED, ""), strict=True)
    ]
    client = H2load(stage.root, load_core, CONNECTIONS, Case.GRPC)
    ratios = []
    for _ in range(1 + rounds):
        before = origin.requests()
        starts = [CpuTime.read([sidecar.pid]) for sidecar in pair]
        loads = client.run(ports, seconds)
        for load in loads:
            checks.check_load("nearside", load, Case.GRPC)
        if not 0 <= origin.requests() - before - loads[1].requests <= 2 * CONNECTIONS:
            raise BenchError("the origin saw other calls than those that pass through")
        hit, through = (
            CpuTime.read([sidecar.pid]).ns_since(start) / load.requests
            for sidecar, start, load in zip(pair, starts, loads, strict=True)
        )
        ratios.append(hit / through)
    return median(ratios[1:])
