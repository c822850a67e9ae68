"""Python's own HTTP server and clients: `serve`, `call ADDRESS` or `proxy ADDRESS PROXY`."""

import hashlib
import http.client
import os
import sys
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# These name the way that a message took, not the message.
OF_THE_HOP = ("host", "connection", "nearside-peer")


class Describe(BaseHTTPRequestHandler):
    """Answers with what it was sent."""

    protocol_version = "HTTP/1.1"

    def describe(self) -> None:
        fields = [field for field in self.headers.items() if field[0].lower() not in OF_THE_HOP]
        digest = hashlib.sha256(self.read_body()).hexdigest()
        body = f"{self.requestline} {fields} {digest}".encode()
        self.send_response_only(200, "Described")
        self.send_header("Date", self.date_time_string(0))
        for cookie in ("c=3", "a=1", "b=2"):
            self.send_header("set-COOKIE", cookie)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = describe  # noqa: N815

    def read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body


def serve() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Describe)
    print(server.server_port, flush=True)
    server.serve_forever()


def show(response: http.client.HTTPResponse) -> None:
    fields = [field for field in response.getheaders() if field[0] != "Connection"]
    print(response.status, response.reason, fields, response.read())


def call(address: str) -> None:
    connection = http.client.HTTPConnection(address, timeout=30)
    for method, body in [
        ("GET", None),
        ("HEAD", None),
        ("POST", b"x" * 3_000_000),
        ("POST", iter([b"in ", b"chunks"])),
    ]:
        connection.request(method, "/a%2Fb//c?x=%20", body, {"x_UNDER": "1"})
        show(connection.getresponse())


def proxy(address: str, through: str = "") -> None:
    if through:
        os.environ["http_proxy"] = f"http://{through}"
    for body in (None, b"a=1"):
        show(urllib.request.urlopen(f"http://{address}/a%2Fb?x=%20", body, timeout=30))


if __name__ == "__main__":
    {"serve": serve, "call": call, "proxy": proxy}[sys.argv[1]](*sys.argv[2:])
