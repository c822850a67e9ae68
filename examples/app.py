"""A stand-in for an app or a service, for the examples in the manual. It listens on loopback only.

It answers any request with JSON that says what it got. `call` counts its requests, so an answer
that a sidecar saved shows an old number. The query can ask for more:

  ids=1,2    a list with one item for each id, as a bulk lookup gives
  sleep=0.5  wait so many seconds first
  status=503 answer with this status
  get=URL    first GET this through the sidecar, and add the answer to `got`; may be repeated
  events=N   send N server-sent events at once, and then keep the stream open for a second
"""

import argparse
import itertools
import json
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# What OpenTelemetry forwards by itself in a real app.
TRACE_HEADERS = ("traceparent", "tracestate")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int, sidecar: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.sidecar = sidecar
        self.calls = itertools.count(1)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def answer(self) -> None:
        target = urlsplit(self.path)
        query = parse_qs(target.query)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = next(self.server.calls)
        time.sleep(float(query.get("sleep", ["0"])[0]))
        if "events" in query:
            return self.send_events(int(query["events"][0]))
        if "ids" in query:
            return self.send_json(
                200, [{"id": id, "call": call} for id in query["ids"][0].split(",")]
            )
        seen = {
            "id": target.path.rsplit("/", 1)[-1],
            "call": call,
            "port": self.server.server_port,
            "request": f"{self.command} {self.path}",
            "headers": {name.lower(): value for name, value in self.headers.items()},
        }
        if body:
            seen["body"] = body.decode(errors="replace")
        if "get" in query:
            seen["got"] = [self.get(url) for url in query["get"]]
        is_graphql = target.path.endswith("/graphql")
        return self.send_json(
            int(query.get("status", ["200"])[0]), {"data": seen} if is_graphql else seen
        )

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer  # noqa: N815

    def get(self, url: str) -> object:
        connection = HTTPConnection("127.0.0.1", self.server.sidecar, timeout=10)
        headers = {name: self.headers[name] for name in TRACE_HEADERS if name in self.headers}
        connection.request("GET", url, headers=headers)
        with connection.getresponse() as response:
            return {"cache-status": response.getheader("cache-status"), "body": json.load(response)}

    def send_json(self, status: int, value: object) -> None:
        body = json.dumps(value).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_events(self, count: int) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for number in range(1, count + 1):
            data = json.dumps({"id": number % 10, "number": number})
            self.wfile.write(f"event: changed\ndata: {data}\n\n".encode())
        self.wfile.write(b"event: job.done\ndata: {}\n\n")
        time.sleep(1)

    def log_message(self, format: str, *args: object) -> None:
        """Silent, so that the output of the examples stays readable."""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ports", type=int, nargs="+", help="each is a server with its own count")
    parser.add_argument("--sidecar", type=int, default=6471, help="the sidecar's outbound port")
    options = parser.parse_args()
    for server in [Server(port, options.sidecar) for port in options.ports]:
        threading.Thread(target=server.serve_forever).start()
    print("ready on", *options.ports, flush=True)


if __name__ == "__main__":
    main()
