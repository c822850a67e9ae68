"""Child processes that are pinned to a core and never outlive the benchmark."""

import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paired import BenchError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
START_SECONDS = 20
STOP_SECONDS = 5


class Process:
    """A running child, ended when `stack` closes. Its output goes to `log`."""

    def __init__(self, stack: ExitStack, argv: Sequence[str], core: int, log: Path) -> None:
        self.name = Path(argv[0]).name
        self._log = log
        with _signals_deferred(), log.open("wb") as output:
            self._child = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                # Its own group keeps Ctrl-C from it, and gives its children an id to end them by.
                process_group=0,
            )
            stack.callback(self._stop)

    @property
    def pid(self) -> int:
        return self._child.pid

    def wait_until(self, ready: Callable[[], bool], poll: float = 0.02) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            self.check_alive()
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {START_SECONDS} s")
            time.sleep(poll)

    def check_alive(self) -> None:
        if (status := self._child.poll()) is not None:
            raise self._failure(f"exited with status {status}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._child.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._child.send_signal(signal.SIGCONT)

    def finish(self, timeout: float) -> str:
        """Wait for a successful exit and return the output."""
        try:
            status = self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise self._failure(f"was still running after {timeout} s") from None
        if status != 0:
            raise self._failure(f"exited with status {status}")
        return self._log.read_text(errors="replace")

    def _failure(self, what: str) -> BenchError:
        tail = self._log.read_text(errors="replace").splitlines()[-20:]
        return BenchError("\n  ".join([f"{self.name} {what}", *tail]))

    def _stop(self) -> None:
        with _signals_deferred():
            for stop in (signal.SIGTERM, signal.SIGKILL):
                # Once the child is reaped, its id may be someone else's.
                if self._child.poll() is not None:
                    return
                os.killpg(self.pid, stop)
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(STOP_SECONDS)


def find_program(name: str) -> str | None:
    # Debian installs servers in sbin, which only root has on its PATH.
    return shutil.which(name) or shutil.which(name, path="/usr/local/sbin:/usr/sbin:/sbin")


def allow_many_files() -> None:
    """Children inherit the limit, and the usual 1,024 is too few for many connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def unwind_on_signals() -> None:
    """Make every request to stop act as Ctrl-C does, so that clean-up runs."""
    for stop in STOP_SIGNALS:
        signal.signal(stop, signal.default_int_handler)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    # Handlers, not a signal mask: a child would inherit the mask.
    received: list[int] = []
    previous = {
        stop: signal.signal(stop, lambda number, _: received.append(number))
        for stop in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)
        if received:
            signal.raise_signal(received[0])
