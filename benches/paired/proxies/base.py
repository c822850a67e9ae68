"""What the benchmark needs to know of a proxy."""

import re
import subprocess
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from paired import loopback
from paired.cases import Job
from paired.certificates import Credentials


@dataclass(frozen=True)
class Site:
    """Where one proxy runs, and how many callers it must hold."""

    directory: Path
    port: int
    admin_port: int
    # The app's, or that of the next proxy in a chain.
    origin_port: int
    connections: int
    # Mutual TLS 1.3 with callers, and with the origin. Sessions are never resumed.
    accepts_tls: Credentials | None = None
    dials_tls: Credentials | None = None
    # Speaks HTTP/2 in plain text.
    origin_http2_port: int = 0
    # Of a second way in, and of an app behind it that never answers.
    holding_ports: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Proxy(ABC):
    name: ClassVar[str]
    install: ClassVar[str]
    # Jobs that it is not measured at.
    lacks: ClassVar[frozenset[Job]] = frozenset()
    version_flag: ClassVar[str] = "--version"

    program: str

    @abstractmethod
    def configure(self, job: Job, site: Site) -> list[str]:
        """Write the config for `job` and return the command that runs it in the foreground."""

    def is_ready(self, site: Site) -> bool:
        return loopback.is_listening(site.port)

    def version(self) -> str:
        done = subprocess.run([self.program, self.version_flag], capture_output=True, text=True)
        found = re.search(r"(?<=[ /])\d+\.\d+\.\d+", done.stdout + done.stderr)
        return found[0] if found else "(unknown version)"


def plain(job: Job) -> Job:
    """What a peer does in place of a job that only nearside has."""
    return {Job.EVERYTHING: Job.INBOUND, Job.CONTEXT: Job.HIT}.get(job, job)
