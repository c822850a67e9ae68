"""A server that numbers its answers, and requests as its client.

`serve`, `search ADDRESS BODY...` or `traced ADDRESS`.
"""

import itertools
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
import sentry_sdk
from sentry_sdk.envelope import Envelope

numbers = itertools.count(1)


class Numbering(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        asked = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        baggage = ",".join(self.headers.get_all("baggage", []))
        body = json.dumps({"number": next(numbers), "asked": asked, "baggage": baggage}).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self) -> None:
        self.do_GET()


class Dropping(sentry_sdk.Transport):
    def capture_envelope(self, envelope: Envelope) -> None:
        pass


def serve() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Numbering)
    print(server.server_port, flush=True)
    server.serve_forever()


def search(address: str, *bodies: str) -> None:
    url, headers = f"http://{address}/products/_search", {"Content-Type": "application/json"}
    for body in bodies:
        answer = requests.post(url, body, headers=headers, timeout=30).json()
        print(answer["number"], answer["asked"])


def traced(address: str) -> None:
    """Makes each call in a transaction of its own, some with baggage of the app's."""
    sentry_sdk.init(
        # Sentry adds no headers to calls to the host of its DSN, so this is not 127.0.0.1.
        dsn="http://key@localhost/1",
        transport=Dropping,
        traces_sample_rate=1.0,
        release="shop@1",
        auto_enabling_integrations=False,
    )
    for at, own in enumerate([None, None, "tenant=a", "tenant=b", "tenant=a"]):
        sentry_sdk.new_trace()
        with sentry_sdk.start_span(name=f"page {at}") as span:
            url = f"http://{address}/products"
            answer = requests.get(url, headers={"baggage": own}, timeout=30).json()
            is_own = f"sentry-trace_id={span.trace_id}" in answer["baggage"]
        print(answer["number"], "this trace" if is_own else "another trace")


if __name__ == "__main__":
    {"serve": serve, "search": search, "traced": traced}[sys.argv[1]](*sys.argv[2:])
