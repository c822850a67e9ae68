"""The traffic that is measured, and what it must be answered with."""

from enum import Enum, StrEnum, auto

LOOPBACK = "127.0.0.1"
SERVICE = "customers"
PATH = "/customers/42"
CUSTOMER_HEADER = "x-customer-id"
HEADERS = {"Host": SERVICE, CUSTOMER_HEADER: "acme"}
# With those, as many as a browser's request has behind an ingress.
MORE_HEADERS = {
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/131.0.0.0",
    "Accept": "application/json, text/plain, */*",
    "Accept-Language": "en-GB,en;q=0.9",
    "Accept-Encoding": "gzip, deflate, br",
    "Referer": "https://shop.example/customers",
    "Cookie": "session=0123456789abcdef0123456789abcdef; theme=dark",
    "Authorization": "Bearer " + "0123456789abcdef" * 8,
    "Sec-Fetch-Mode": "cors",
    "X-Forwarded-For": "203.0.113.7",
    "X-Forwarded-Proto": "https",
    "X-Real-IP": "203.0.113.7",
    "X-Request-ID": "0af7651916cd43dd8448eb211c80319c",
    "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00",
}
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
    INBOUND_15 = "inbound-15"
    OUTBOUND_15 = "outbound-15"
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
            Case.INBOUND_15: "pass-through to one app, with 15 headers",
            Case.OUTBOUND_15: "pass-through, routed by Host, with 15 headers",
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
        is_inbound = self in (Case.MTLS, Case.LARGE)
        return Job.INBOUND if is_inbound else Job[self.name.removesuffix("_15")]

    @property
    def headers(self) -> dict[str, str]:
        return HEADERS | MORE_HEADERS if self.name.endswith("_15") else HEADERS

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
