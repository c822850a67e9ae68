"""The traffic that is measured, and what it must be answered with."""

from enum import Enum, StrEnum, auto

LOOPBACK = "127.0.0.1"
SERVICE = "customers"
PATH = "/customers/42"
CUSTOMER_HEADER = "x-customer-id"
HEADERS = {"Host": SERVICE, CUSTOMER_HEADER: "acme"}
BODY = "0123456789abcdef" * 64
LARGE_PATH = "/large"
LARGE_BODY = BODY * 1024
GRPC_PATH = "/customers.Customers/Get"


class Job(Enum):
    """What one process does. Every proxy is given an equivalent config for it."""

    INBOUND = auto()
    OUTBOUND = auto()
    HIT = auto()
    LIMITED = auto()
    EVERYTHING = auto()
    CONTEXT = auto()
    HTTP2 = auto()
    GRPC = auto()
    TCP = auto()


class Case(StrEnum):
    """What is measured: the job of the same name, or for `MTLS` a chain of two."""

    INBOUND = "inbound"
    OUTBOUND = "outbound"
    HIT = "hit"
    LIMITED = "429"
    EVERYTHING = "everything"
    CONTEXT = "context"
    MTLS = "mtls"
    HTTP2 = "http2"
    GRPC = "grpc"
    LARGE = "large"
    TCP = "tcp"

    @property
    def description(self) -> str:
        return {
            Case.INBOUND: "pass-through to one app",
            Case.OUTBOUND: "pass-through, routed by Host",
            Case.HIT: "answered from the cache",
            Case.LIMITED: "refused by a customer's spent limit",
            Case.EVERYTHING: "caller, three limits, a scope and 1% tracing; the peer has none",
            Case.CONTEXT: "answered from the request's context; the peer has a cache hit",
            Case.MTLS: "outbound, mutual TLS, then inbound; the sum of two processes",
            Case.HTTP2: "pass-through of HTTP/2, 16 streams a connection",
            Case.GRPC: "unary gRPC calls, 16 streams a connection",
            Case.LARGE: "pass-through of 1 MiB answers",
            Case.TCP: "the same requests, relayed as bytes",
        }[self]

    @property
    def job(self) -> Job:
        return Job.INBOUND if self in (Case.MTLS, Case.LARGE) else Job[self.name]

    @property
    def path(self) -> str:
        return {Case.LARGE: LARGE_PATH, Case.GRPC: GRPC_PATH}.get(self, PATH)

    @property
    def status(self) -> int:
        return 429 if self is Case.LIMITED else 200

    @property
    def is_http2(self) -> bool:
        return self in (Case.HTTP2, Case.GRPC)

    @property
    def reaches_origin(self) -> bool:
        return self not in (Case.HIT, Case.LIMITED, Case.CONTEXT)
