"""Proof that a run measured its case: a proxy that answers wrongly can be very fast."""

import ssl
from collections.abc import Sequence
from contextlib import suppress

from paired import BenchError, loopback
from paired.cases import BODY, CUSTOMER_HEADER, HEADERS, LARGE_BODY, PATH, Case
from paired.certificates import Credentials
from paired.origin import Origin
from paired.wrk import Load


def prime(name: str, port: int, headers: dict[str, str], case: Case) -> None:
    """Fill the cache or spend the limit, and check the answers on the way."""
    if case.is_http2:
        return
    _expect(name, port, headers, 200)
    _expect(name, port, headers, case.status)
    if case is Case.LARGE and loopback.get(port, case.path, headers).body != LARGE_BODY:
        raise BenchError(f"{name}: the large body is not the origin's")
    if case is Case.LIMITED:
        _expect(name, port, HEADERS | {CUSTOMER_HEADER: "another"}, 200)


def check_mutual_tls(name: str, port: int, caller: Credentials, origin: Origin) -> None:
    """The inbound proxy lets in only TLS with a certificate, so that is what the chain speaks."""
    tls = ssl.create_default_context(cafile=caller.ca)
    tls.minimum_version = ssl.TLSVersion.TLSv1_3
    # The certificate names the service, not the address.
    tls.check_hostname = False
    for what, context in (("plain HTTP", None), ("TLS without a certificate", tls)):
        before, is_served = origin.requests(), False
        # Some refuse with a status, and some by hanging up.
        with suppress(BenchError):
            is_served = loopback.get(port, PATH, HEADERS, context).status < 400
        if is_served or origin.requests() != before:
            raise BenchError(f"{name}: the inbound proxy does not refuse {what}")
    # A proxy that is merely broken would have refused those too.
    tls.load_cert_chain(caller.cert, caller.key)
    _expect(name, port, HEADERS, 200, tls)


def check_load(name: str, load: Load, case: Case) -> None:
    if any(load.socket_errors.values()):
        raise BenchError(f"{name}: wrk had socket errors: {load.socket_errors}")
    if load.requests == 0:
        raise BenchError(f"{name}: no request was answered")

    # Without a count by status, wrk only tells errors from successes.
    if load.statuses:
        wrong = load.requests - load.statuses.get(str(case.status), 0)
    elif case.status >= 400:
        wrong = load.requests - load.error_statuses
    else:
        wrong = load.error_statuses
    if wrong > _refills(load, case):
        seen = f"; statuses: {load.statuses}" if load.statuses else ""
        raise BenchError(f"{name}: {wrong} of {load.requests} answers were not {case.status}{seen}")


def check_origin(seen: int, loads: Sequence[Load], case: Case, connections: int) -> None:
    answered = sum(load.requests for load in loads)
    if case.reaches_origin:
        # Requests in flight when this run or the last one ended reach the origin unanswered.
        least, most = answered, answered + 2 * connections * len(loads)
    else:
        least, most = 0, sum(_refills(load, case) for load in loads)
    if not least <= seen <= most:
        raise BenchError(
            f"the origin saw {seen} requests for {answered} answers; expected {least} to {most}"
        )


def _refills(load: Load, case: Case) -> int:
    # nginx knows no rate below one a minute, so a spent limit lets that many through.
    return 1 + load.duration_us // 60_000_000 if case is Case.LIMITED else 0


def _expect(
    name: str, port: int, headers: dict[str, str], status: int, tls: ssl.SSLContext | None = None
) -> None:
    answer = loopback.get(port, PATH, headers, tls)
    if answer.status != status:
        raise BenchError(
            f"{name}: expected {status} for {headers}, got {answer.status}: {answer.body[:200]!r}"
        )
    if status == 200 and answer.body != BODY:
        raise BenchError(f"{name}: the body is not the origin's: {answer.body[:200]!r}")
    # wrk would reconnect without a word, and the run would measure connection set-up.
    if not answer.keep_alive:
        raise BenchError(f"{name}: closes the connection after a {status}")
