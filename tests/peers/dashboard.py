"""Runs the dashboard's queries on a real Prometheus that scrapes the demo: `dashboard.py BINARY`.

Needs `prometheus` and `redis-server`. Exits 1, naming each query that got no data.
"""

import contextlib
import http.client
import json
import math
import re
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/nearside.json").read_text(encoding="utf-8"))
WINDOW = "4s"
PATIENCE = 40

# Takes the place of the demo's `limited.yaml`, to turn on what the demo leaves off.
EVERY_FEATURE = """
version: 1
name: limited
workers: 1
admin: { listen: 127.0.0.1:0 }
drain: { delay: 0s }
caller: { customer: { header: x-customer-id }, user: { header: x-user-id } }
cluster: { redis: "redis://%(redis)s" }
telemetry: { otlp: { endpoint: "http://%(app)s" } }
inbound:
  ports: [{ listen: 127.0.0.1:0, app: "%(app)s" }]
  limits: [{ name: reports, per: [customer], rate: 1/s, scope: service, match: GET /report }]
  deny: [{ name: internal, match: /internal/** }]
  shed: {}
  routes: [{ match: GET /events, events: { rate: 50/s } }]
outbound: { listen: 127.0.0.1:0, unlisted: deny }
context: { keys: [{ file: mesh.key }] }
services:
  app:
    listen: 127.0.0.1:%(calls)s
    endpoints: ["%(app)s"]
    routes: [{ match: /**, share: everyone, cache: { ttl: 1m, until_changed: 1h, verify: 100%% } }]
"""


class App(BaseHTTPRequestHandler):
    """Sends one event, or fails. As a collector it takes no spans, which are counted as lost."""

    def do_GET(self) -> None:
        self.send_response(500 if self.path == "/broken" else 200)
        kind = "plain" if self.path == "/cached" else "event-stream"
        self.send_header("Content-Type", f"text/{kind}")
        self.end_headers()
        self.wfile.write(b"data: {}\n\n")

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


def get(address: str, target: str, headers: dict[str, str] | None = None) -> bytes:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", target, headers=headers or {})
        return connection.getresponse().read()


def visit(address: str, *paths: str) -> None:
    for path in paths:
        sampled = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"
        get(address, path, {"x-customer-id": "1", "x-user-id": "1", "traceparent": sampled})


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(10)
            except subprocess.TimeoutExpired:
                child.kill()


@contextlib.contextmanager
def traffic(step: Callable[[], None]) -> Iterator[None]:
    """Repeats `step` ten times a second."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(0.1):
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def settle(complaints: Callable[[], list[str]]) -> None:
    """Waits until there are no complaints, or exits with the last ones."""
    deadline = time.monotonic() + PATIENCE
    while left := complaints():
        if time.monotonic() > deadline:
            sys.exit("\n".join(left))
        time.sleep(0.3)


def expand(query: str) -> str:
    """Fills in the variables as Grafana does when the dashboard is first opened."""
    values = {"__rate_interval": WINDOW, "__range": WINDOW}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            (chosen,) = variable["current"]["value"]
            values[variable["name"]] = variable["allValue"] if chosen == "$__all" else chosen
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


def targets() -> list[tuple[str, dict[str, Any]]]:
    # A collapsed row holds its panels.
    panels = [panel for top in DASHBOARD["panels"] for panel in [top, *top.get("panels", [])]]
    return [(panel["title"], target) for panel in panels for target in panel.get("targets", [])]


class Prometheus:
    def __init__(self, directory: Path, admins: list[str]) -> None:
        """Copies the shipped config and rules, with shorter intervals and the demo as targets."""
        rules = "../helm/nearside/files/rules.yaml"
        for name, interval in (("prometheus.yaml", "500ms"), (rules, "1s")):
            text = (DEPLOY / "prometheus" / name).read_text(encoding="utf-8")
            text = text.replace(rules, "rules.yaml")
            text = re.sub(r"interval: \w+", f"interval: {interval}", text)
            (directory / Path(name).name).write_text(text, encoding="utf-8")
        (directory / "targets").mkdir()
        (directory / "targets/demo.json").write_text(json.dumps([{"targets": admins}]))
        self.admins = admins
        self.address = f"127.0.0.1:{free_port()}"
        self.command = [
            "prometheus",
            f"--config.file={directory}/prometheus.yaml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address={self.address}",
            "--enable-feature=exemplar-storage",
            "--log.level=error",
        ]

    def ask(self, path: str, parameters: dict[str, Any]) -> Any:
        answer = json.loads(get(self.address, f"/api/v1/{path}?{urlencode(parameters)}"))
        if answer["status"] != "success":
            sys.exit(f"{parameters}: {answer['error']}")
        return answer.get("data")

    def values(self, query: str) -> list[float]:
        result = self.ask("query", {"query": query})["result"]
        return [value for one in result if math.isfinite(value := float(one["value"][1]))]

    def starting(self) -> list[str]:
        with contextlib.suppress(OSError):
            if b"is Ready" in get(self.address, "/-/ready"):
                return []
        return ["Prometheus did not start"]

    def warming_up(self) -> list[str]:
        """Rates compare only once every series has been there for a whole window."""
        if self.values("sum(up)") != [len(self.admins)]:
            scraped = self.ask("targets", {})["activeTargets"]
            return ["not every sidecar is up", *(one["lastError"] for one in scraped)]
        return [
            f"no {WINDOW} of {name}"
            for name in ("nearside_calls_asked_total", "nearside_requests_total")
            if not self.values(f"count({name} offset {WINDOW}) == count({name})")
        ]

    def wrong_fan_out(self) -> list[str]:
        queries = {(title, one["legendFormat"]): expand(one["expr"]) for title, one in targets()}
        graph = "Inside calls per outside request"
        wrong = []
        for asking, sending in (("Asked per request", "Sent per request"), (graph, graph)):
            asked = self.values(queries[asking, "asked"])
            sent = self.values(queries[sending, "sent"])
            # The sidecars are scraped at different moments, so the ratio is not exact.
            if not (asked and sent and abs(asked[0] - 8) < 0.25 and 0 < sent[0] < 7):
                wrong.append(f"{asking}: {asked} asked and {sent} sent, not 8 and fewer")
        return wrong

    def without_data(self) -> list[str]:
        empty = []
        for variable in DASHBOARD["templating"]["list"]:
            if variable["type"] == "query":
                call = expand(variable["query"]).removeprefix("label_values(").removesuffix(")")
                series, label = call.rsplit(", ", 1)
                if not self.ask(f"label/{label}/values", {"match[]": series}):
                    empty.append(f"no values for ${variable['name']}: {variable['query']}")
        for title, target in targets():
            query = expand(target["expr"])
            if not self.values(query):
                empty.append(f"no data for {title}: {query}")
            if target.get("exemplar") and not self.trace_ids(query):
                empty.append(f"no exemplar with a trace_id for {title}: {query}")
        return empty

    def trace_ids(self, query: str) -> list[str]:
        found = self.ask("query_exemplars", {"query": query}) or []
        ids = [one["labels"].get("trace_id", "") for each in found for one in each["exemplars"]]
        return [one for one in ids if re.fullmatch("[0-9a-f]{32}", one)]

    def failing_rules(self) -> list[str]:
        rules = [rule for group in self.ask("rules", {})["groups"] for rule in group["rules"]]
        failing = [rule for rule in rules if rule["health"] != "ok"]
        empty = [
            rule for rule in rules if rule["type"] == "recording" and not self.values(rule["name"])
        ]
        # The usual peak comes from earlier days.
        return [f"rule {rule['name']}: {rule.get('lastError')}" for rule in failing] + [
            f"no data for {rule['name']}" for rule in empty if "usual_peak" not in rule["name"]
        ]


def main(binary: str) -> None:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        directory = Path(enter(tempfile.TemporaryDirectory(prefix="nearside-dashboard-")))

        server = enter(ThreadingHTTPServer(("127.0.0.1", 0), App))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        app = f"127.0.0.1:{server.server_port}"

        port = free_port()
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        enter(running(*redis, cwd=directory, stdout=subprocess.DEVNULL))

        serve = [binary, "demo", "--serve", "--json", "--otlp", f"http://{app}"]
        output = enter(running(*serve, stdout=subprocess.PIPE)).stdout
        if not (select.select([output], [], [], PATIENCE)[0] and (line := output.readline())):
            sys.exit("the demo did not start")
        demo = json.loads(line)
        calls = free_port()
        config = EVERY_FEATURE % {"app": app, "redis": f"127.0.0.1:{port}", "calls": calls}
        (Path(demo["configs"]) / "limited.yaml").write_text(config)

        prometheus = Prometheus(directory, demo["admins"])
        enter(running(*prometheus.command))
        settle(prometheus.starting)

        with traffic(lambda: visit(demo["api"], "/dashboard")):
            settle(prometheus.warming_up)
            settle(prometheus.wrong_fan_out)

        def everything() -> None:
            visit(demo["api"], "/dashboard", "/team")
            visit(demo["limited"], "/report", "/internal/keys", "/events", "/broken")
            visit(f"127.0.0.1:{calls}", "/cached")
            get(demo["limited"], "/Shop/Get", {"content-type": "application/grpc"})

        with traffic(everything):
            settle(lambda: prometheus.without_data() + prometheus.failing_rules())
    print(f"{len(targets())} panel queries have data, and /dashboard asks for 8 calls")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    # Unwinds, so that the children end too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    main(sys.argv[1])
