"""One case, measured for two proxies side by side."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

from paired import checks
from paired.cases import Case
from paired.chain import Chain
from paired.h2load import STREAMS, H2load
from paired.origin import Origin
from paired.proxies.base import Proxy
from paired.usage import CpuTime, rss_bytes
from paired.wrk import Load, Wrk

WARM_UP_SECONDS = 1


@dataclass(frozen=True)
class Rig:
    """What is the same for every pair."""

    wrk: str
    origin: str
    proxy_core: int
    load_core: int
    connections: int
    seconds: int
    rounds: int


@dataclass(frozen=True)
class Figures:
    """One proxy's medians over the rounds, and its memory."""

    name: str
    cpu_us_per_request: float
    requests_per_second: float
    p50_ms: float
    p99_ms: float
    rss_idle_bytes: int
    rss_after_load_bytes: int


@dataclass(frozen=True)
class Comparison:
    case: Case
    subject: Figures
    peer: Figures
    # The subject's CPU per request over the peer's: the median, then every round's.
    ratio: float
    ratios: list[float]


def compare(rig: Rig, case: Case, subject: Proxy, peer: Proxy) -> Comparison:
    with ExitStack() as stack:
        root = stack.enter_context(TemporaryDirectory(prefix="nearside-bench-"))

        def directory() -> Path:
            return Path(mkdtemp(dir=root))

        origin = Origin(stack, rig.origin, directory(), rig.load_core, rig.connections)
        pair = []
        for proxy in (subject, peer):
            chain = Chain(stack, proxy, case, origin, directory(), rig.proxy_core, rig.connections)
            pair.append(_Contender(proxy.name, chain, case))
        ours, theirs = pair
        common = (directory(), rig.load_core, rig.connections)
        headers = ours.chain.headers
        in_flight = max(rig.connections, STREAMS) if case.is_http2 else rig.connections
        client = (
            H2load(*common, case) if case.is_http2 else Wrk(rig.wrk, *common, case.path, headers)
        )

        def fill_pools() -> None:
            for side in pair:
                side.chain.fill_pool()

        def load(seconds: int, *, statuses: bool = False) -> list[Load]:
            before = origin.requests()
            loads = client.run([side.chain.port for side in pair], seconds, statuses=statuses)
            for side, seen in zip(pair, loads, strict=True):
                side.chain.check_alive()
                checks.check_load(side.name, seen, case)
            checks.check_origin(origin.requests() - before, loads, case, in_flight)
            return loads

        fill_pools()
        load(WARM_UP_SECONDS, statuses=True)
        for _ in range(rig.rounds):
            fill_pools()
            starts = [CpuTime.read(side.chain.pids) for side in pair]
            for side, start, seen in zip(pair, starts, load(rig.seconds), strict=True):
                side.record(start, seen)
            # Taking turns to start first keeps a head start out of the ratio.
            pair.reverse()
        # Counting by status slows wrk, so it is done on both sides of the rounds, not in them.
        load(WARM_UP_SECONDS, statuses=True)

        ratios = [a / b for a, b in zip(ours.cpu_us, theirs.cpu_us, strict=True)]
        return Comparison(case, ours.figures(), theirs.figures(), median(ratios), ratios)


class _Contender:
    """A proxy that is running and primed, with its rounds so far."""

    def __init__(self, name: str, chain: Chain, case: Case) -> None:
        self.name = name
        self.chain = chain
        checks.prime(name, chain.port, chain.headers, case)
        self.cpu_us: list[float] = []
        self._loads: list[Load] = []
        self._rss_idle = rss_bytes(self.chain.pids)

    def record(self, start: CpuTime, load: Load) -> None:
        self.cpu_us.append(CpuTime.read(self.chain.pids).ns_since(start) / 1e3 / load.requests)
        self._loads.append(load)

    def figures(self) -> Figures:
        loads = self._loads
        return Figures(
            name=self.name,
            cpu_us_per_request=median(self.cpu_us),
            requests_per_second=median(load.requests * 1e6 / load.duration_us for load in loads),
            p50_ms=median(load.p50_us for load in loads) / 1e3,
            p99_ms=median(load.p99_us for load in loads) / 1e3,
            rss_idle_bytes=self._rss_idle,
            rss_after_load_bytes=rss_bytes(self.chain.pids),
        )
