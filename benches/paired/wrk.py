"""Load from wrk, and its account of what came back."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from paired.cases import LOOPBACK
from paired.processes import Process

SCRIPT = Path(__file__).with_name("wrk.lua")


@dataclass(frozen=True)
class Load:
    """What one run of wrk saw."""

    requests: int
    duration_us: int
    p50_us: int
    p99_us: int
    # Answers of 400 and above.
    error_statuses: int
    socket_errors: dict[str, int]
    # Empty unless asked for.
    statuses: dict[str, int]

    @classmethod
    def of(cls, wrk: Process, seconds: int) -> "Load":
        return cls(**json.loads(wrk.finish(timeout=seconds + 15).splitlines()[-1]))


@dataclass(frozen=True)
class Wrk:
    program: str
    directory: Path
    core: int
    connections: int
    path: str
    headers: dict[str, str]
    script: Path = SCRIPT

    def run(self, ports: Sequence[int], seconds: int, *, statuses: bool = False) -> list[Load]:
        """Load all `ports` at the same time, with one wrk each."""
        with ExitStack() as stack:
            running = [self.start(stack, port, seconds, statuses=statuses) for port in ports]
            return [Load.of(process, seconds) for process in running]

    def start(
        self, stack: ExitStack, port: int, seconds: int, *, statuses: bool = False
    ) -> Process:
        log = self.directory / f"{port}.log"
        return Process(stack, self._command(port, seconds, statuses), self.core, log)

    def _command(self, port: int, seconds: int, statuses: bool) -> list[str]:
        return [
            self.program,
            "--threads=1",
            f"--connections={self.connections}",
            f"--duration={seconds}s",
            f"--script={self.script}",
            *(f"--header={name}: {value}" for name, value in self.headers.items()),
            f"http://{LOOPBACK}:{port}{self.path}",
            *(["statuses"] if statuses else []),
        ]
