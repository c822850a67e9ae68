"""The processes that one proxy needs for a case, started and joined up."""

import socket
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

from paired import certificates, checks, loopback
from paired.cases import HEADERS, LOOPBACK, PATH, Case, Job
from paired.certificates import Credentials
from paired.origin import Origin
from paired.processes import Process
from paired.proxies.base import Proxy, Site

DIAL_SECONDS = 0.2


class Chain:
    """One process, or for mutual TLS two, between `port` and the origin."""

    def __init__(
        self,
        stack: ExitStack,
        proxy: Proxy,
        case: Case,
        origin: Origin,
        directory: Path,
        core: int,
        connections: int,
    ) -> None:
        self.processes: list[Process] = []
        self._case = case
        self._connections = connections
        self.headers = case.headers
        holder = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        (way_in,) = loopback.free_ports(1)

        def start(
            job: Job,
            next_port: int,
            *,
            accepts_tls: Credentials | None = None,
            dials_tls: Credentials | None = None,
        ) -> int:
            port, admin_port = loopback.free_ports(2)
            home = Path(mkdtemp(dir=directory))
            ports = (port, admin_port, next_port)
            more = (origin.http2_port, (way_in, holder.getsockname()[1]))
            site = Site(home, *ports, connections, accepts_tls, dials_tls, *more)
            process = Process(stack, proxy.configure(job, site), core, home / "log")
            process.wait_until(lambda: proxy.is_ready(site))
            self.processes.append(process)
            return port

        if case is Case.MTLS:
            caller, service = certificates.issue(directory)
            inbound = start(Job.INBOUND, origin.port, accepts_tls=service)
            checks.check_mutual_tls(proxy.name, inbound, caller, origin)
            self.port = start(Job.OUTBOUND, inbound, dials_tls=caller)
        else:
            self.port = start(case.job, origin.port)
        if case is Case.CONTEXT and loopback.is_listening(way_in):
            self.headers = HEADERS | {"tracestate": _hold_request(stack, way_in, holder)}

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def fill_pool(self) -> None:
        """Make a mutual TLS connection for every caller now, to keep handshakes out of a round.

        A proxy may drop those that were busy when wrk stopped, and each costs milliseconds.
        """
        if self._case is not Case.MTLS:
            return
        inbound, _outbound = self.processes
        # While nothing is answered, no two requests can share a connection.
        with ExitStack() as answers, inbound.paused():
            answers.enter_context(loopback.in_flight(self.port, PATH, HEADERS, self._connections))
            time.sleep(DIAL_SECONDS)

    def check_alive(self) -> None:
        for process in self.processes:
            process.check_alive()


def _hold_request(stack: ExitStack, port: int, app: socket.socket) -> str:
    """Keep a request open, and return the `tracestate` with which calls are made for it."""
    caller = stack.enter_context(socket.create_connection((LOOPBACK, port)))
    caller.sendall(b"GET / HTTP/1.1\r\nHost: app\r\n\r\n")
    head = stack.enter_context(app.accept()[0]).recv(4096).decode().lower()
    return head.split("tracestate: ")[1].split()[0]
