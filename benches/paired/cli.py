"""The command line: find the programs, measure every pair, print the report."""

import argparse
import os
import sys
from pathlib import Path

from paired import BenchError, chart
from paired.cases import Case
from paired.measure import Comparison, Rig, compare
from paired.processes import allow_many_files, find_program, unwind_on_signals
from paired.proxies import PEERS
from paired.proxies.base import Proxy
from paired.proxies.nearside import Nearside, build_release
from paired.proxies.nginx import Nginx
from paired.report import Report


def main() -> int:
    args = _parser().parse_args()
    unwind_on_signals()
    try:
        report = _run(args)
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    if args.chart:
        args.chart.write_text(chart.svg(report.comparisons))
    print(report.as_json() if args.json else report.as_table())
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Run wrk against nearside and one peer at a time, both on the same core, "
        "and compare their CPU time per request."
    )
    add = parser.add_argument
    add("--case", action="append", choices=list(map(str, Case)), help="repeatable; default: all")
    add("--peer", action="append", choices=PEERS, help="repeatable; default: all")
    add("--seconds", type=_positive, default=3, metavar="N", help="of a round; default: 3")
    add("--rounds", type=_positive, default=5, metavar="N", help="for a pair; default: 5")
    add("--connections", type=_positive, default=64, metavar="N", help="to a proxy; default: 64")
    add("--envoy", type=_executable, metavar="PATH", help="default: envoy on PATH")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--binary", type=_executable, metavar="PATH", help="nearside; default: build a release")
    add("--subject", choices=PEERS, help="put this peer in nearside's place, to check the method")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _executable(text: str) -> str:
    path = Path(text).absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not an executable file")
    return str(path)


def _run(args: argparse.Namespace) -> Report:
    rig = _rig(args)
    peers, skipped = [], {}
    for name in dict.fromkeys(args.peer or PEERS):
        try:
            peers.append(_peer(name, args))
        except BenchError as error:
            skipped[name] = str(error)
            print(f"skipping {name}: {error}", file=sys.stderr)
    if not peers:
        raise BenchError("there is no peer to compare with")
    subject = (
        _peer(args.subject, args) if args.subject else Nearside(args.binary or build_release())
    )
    versions = {proxy.name: proxy.version() for proxy in (subject, *peers)}

    allow_many_files()
    comparisons: list[Comparison] = []
    for case in map(Case, dict.fromkeys(args.case or Case)):
        for peer in (peer for peer in peers if case.job not in peer.lacks | subject.lacks):
            print(f"{case}: {subject.name} / {peer.name} ... ", end="", file=sys.stderr, flush=True)
            comparisons.append(compare(rig, case, subject, peer))
            print(f"{comparisons[-1].ratio:.2f}", file=sys.stderr)
    return Report(rig, versions, comparisons, skipped)


def _rig(args: argparse.Namespace) -> Rig:
    if sys.platform != "linux":
        raise BenchError("the benchmark needs Linux, for /proc and for pinning to a core")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchError("the benchmark needs two cores: one for the proxies, one for the load")
    _require("taskset", "apt install util-linux")
    return Rig(
        wrk=_require("wrk", "apt install wrk"),
        origin=_require(Nginx.name, Nginx.install),
        proxy_core=cores[1],
        load_core=cores[0],
        connections=args.connections,
        seconds=args.seconds,
        rounds=args.rounds,
    )


def _peer(name: str, args: argparse.Namespace) -> Proxy:
    kind = PEERS[name]
    given = args.envoy if name == "envoy" else None
    return kind(given or _require(name, kind.install))


def _require(name: str, install: str) -> str:
    if program := find_program(name):
        return program
    raise BenchError(f"{name} was not found; to get it: {install}")
