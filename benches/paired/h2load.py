"""Load from h2load, accounted for as wrk's is."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paired import BenchError
from paired.cases import BODY, CUSTOMER_HEADER, LOOPBACK, SERVICE, Case
from paired.processes import Process, find_program
from paired.wrk import Load

STREAMS = 16


@dataclass(frozen=True)
class H2load:
    directory: Path
    core: int
    connections: int
    case: Case

    def run(self, ports: Sequence[int], seconds: int, *, statuses: bool = False) -> list[Load]:
        """Statuses are always counted."""
        with ExitStack() as stack:
            running = [
                Process(stack, self._command(port, seconds), self.core, self._file(port, "log"))
                for port in ports
            ]
            outputs = [process.finish(timeout=seconds + 15) for process in running]
        return [self._load(port, text, seconds) for port, text in zip(ports, outputs, strict=True)]

    def _file(self, port: int, kind: str) -> Path:
        return self.directory / f"{port}.{kind}"

    def _command(self, port: int, seconds: int) -> list[str]:
        if not (program := find_program("h2load")):
            raise BenchError("h2load was not found; to get it: apt install nghttp2-client")
        self._file(port, "times").unlink(missing_ok=True)
        self._file(port, "message").write_bytes(b"\0\0\0\0\x04\n\x0242")
        grpc = ["--header=content-type: application/grpc", "--header=te: trailers"]
        return [
            program,
            f"--clients={max(1, self.connections // STREAMS)}",
            f"--max-concurrent-streams={STREAMS}",
            f"--duration={seconds}",
            f"--log-file={self._file(port, 'times')}",
            f"--header=:authority: {SERVICE}",
            f"--header={CUSTOMER_HEADER}: acme",
            *([*grpc, f"--data={self._file(port, 'message')}"] if self.case is Case.GRPC else []),
            f"http://{LOOPBACK}:{port}{self.case.path}",
        ]

    def _load(self, port: int, output: str, seconds: int) -> Load:
        rows = [line.split("\t") for line in self._file(port, "times").read_text().splitlines()]
        times = sorted(int(row[2]) for row in rows) or [0]
        data = re.search(r"\((\d+)\) data", output)
        if not data or int(data[1]) < len(rows) * len(BODY):
            raise BenchError(f"h2load got less than the origin's bodies:\n{output}")
        return Load(
            requests=len(rows),
            duration_us=seconds * 1_000_000,
            p50_us=times[len(times) // 2],
            p99_us=times[len(times) * 99 // 100],
            error_statuses=0,
            socket_errors={},
            statuses=dict(Counter(row[1] for row in rows)),
        )
