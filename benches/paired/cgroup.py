"""A real memory cgroup, of either version."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paired import BenchError

MOUNTS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Cgroup:
    directory: Path

    def wrap(self, argv: Sequence[str]) -> list[str]:
        """The command that runs `argv` inside it."""
        enter = 'echo $$ >"$0/cgroup.procs" && exec "$@"'
        return ["sh", "-c", enter, str(self.directory), *argv]

    def charged(self) -> int:
        """All that counts against the limit under cgroup v2, socket buffers included."""
        names = ["memory.current", "memory.usage_in_bytes", "memory.kmem.tcp.usage_in_bytes"]
        files = [self.directory / name for name in names]
        return sum(int(file.read_text()) for file in files if file.exists())


@contextmanager
def limited_to(limit: int) -> Iterator[Cgroup]:
    membership = Path("/proc/self/cgroup").read_text()
    _, is_v1, own = membership.partition(":memory:/")
    # Under v2 a cgroup with processes in it cannot pass the controller down.
    parent = MOUNTS / "memory" / own.split("\n")[0] if is_v1 else MOUNTS
    directory = parent / f"nearside-bench-{os.getpid()}"
    try:
        directory.mkdir()
    except OSError as error:
        raise BenchError(f"cannot make a cgroup, which takes root: {error}") from error
    settings = {
        "memory.max": limit,
        "memory.swap.max": 0,
        "memory.limit_in_bytes": limit,
        "memory.memsw.limit_in_bytes": limit,
        # Any limit makes v1 count socket buffers. This one is too high to hold them back.
        "memory.kmem.tcp.limit_in_bytes": 64 * limit,
    }
    try:
        for name, value in settings.items():
            if (directory / name).exists():
                (directory / name).write_text(str(value))
        yield Cgroup(directory)
    finally:
        directory.rmdir()
