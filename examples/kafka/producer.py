"""An HTTP service that looks a customer up, and then puts an order on a topic."""

import argparse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, Request, build_opener

from confluent_kafka import Producer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--broker", required=True)
    parser.add_argument("--sidecar", required=True, help="its outbound port, as HOST:PORT")
    args = parser.parse_args()
    producer = Producer({"bootstrap.servers": args.broker, "log_level": 2})
    sidecar = build_opener(ProxyHandler({"http": f"http://{args.sidecar}"}))

    class Orders(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            order = self.rfile.read(int(self.headers.get("content-length", 0)))
            trace = {name: self.headers[name] for name in ("traceparent", "tracestate")}
            with sidecar.open(Request("http://customers/me", headers=trace)) as customer:
                # All that nearside asks of a producer: the context of its last lookup or write.
                context = customer.headers["nearside-context"]
            producer.produce("orders", order, partition=0, headers={"nearside-context": context})
            self.send_response(503 if producer.flush(10) else 202)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer(("127.0.0.1", args.port), Orders).serve_forever()


if __name__ == "__main__":
    main()
