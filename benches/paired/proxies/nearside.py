"""nearside, with its defaults left on, metrics included."""

import json
import secrets
import shutil
import subprocess
from pathlib import Path
from textwrap import dedent
from typing import assert_never

from paired import BenchError, loopback
from paired.cases import CUSTOMER_HEADER, LOOPBACK, SERVICE, Job
from paired.certificates import SERVICE_ID
from paired.proxies.base import Proxy, Site

REPOSITORY = Path(__file__).resolve().parents[3]


class Nearside(Proxy):
    name = "nearside"

    def configure(self, job: Job, site: Site) -> list[str]:
        common = f"""\
            version: 1
            workers: 1
            admin: {{ listen: "{LOOPBACK}:{site.admin_port}" }}
            drain: {{ delay: 0s, timeout: 1s }}
        """
        (site.directory / "mesh.key").write_text(secrets.token_hex(32))
        config = site.directory / "nearside.yaml"
        config.write_text(dedent(common) + _tls(site) + dedent(_sections(job, site)))
        return [self.program, "run", "-c", str(config)]

    def is_ready(self, site: Site) -> bool:
        return loopback.is_ok(site.admin_port, "/readyz")


def _tls(site: Site) -> str:
    if not (own := site.accepts_tls or site.dials_tls):
        return ""
    return f'tls: {{ cert: "{own.cert}", key: "{own.key}", ca: "{own.ca}", mode: strict }}\n'


def _sections(job: Job, site: Site) -> str:
    listen, origin = f'"{LOOPBACK}:{site.port}"', f'"{LOOPBACK}:{site.origin_port}"'
    match job:
        case Job.INBOUND:
            return f"""\
                inbound:
                  ports: [{{ listen: {listen}, app: {origin} }}]
            """
        case Job.OUTBOUND:
            identity = f'identity: "{SERVICE_ID}"' if site.dials_tls else ""
            return f"""\
                outbound: {{ listen: {listen} }}
                services:
                  {SERVICE}:
                    endpoints: [{origin}]
                    {identity}
            """
        case Job.HIT:
            return f"""\
                outbound: {{ listen: {listen} }}
                services:
                  {SERVICE}:
                    endpoints: [{origin}]
                    routes:
                      - match: GET /customers/{{id}}
                        cache: {{ ttl: 1h }}
            """
        case Job.LIMITED:
            return f"""\
                caller:
                  customer: {{ header: {CUSTOMER_HEADER} }}
                inbound:
                  ports: [{{ listen: {listen}, app: {origin} }}]
                  limits:
                    - {{ name: customer, per: [customer], rate: 1/h, burst: 1 }}
            """
        case Job.HTTP2 | Job.GRPC:
            app = f'"{LOOPBACK}:{site.origin_http2_port}"'
            return f"inbound: {{ ports: [{{ listen: {listen}, app: {app} }}] }}"
        case Job.TCP:
            return f"inbound: {{ ports: [{{ listen: {listen}, app: {origin}, protocol: tcp }}] }}"
        case Job.EVERYTHING:
            return f"""\
                caller:
                  customer: {{ header: {CUSTOMER_HEADER} }}
                  user: {{ header: {CUSTOMER_HEADER} }}
                inbound:
                  ports: [{{ listen: {listen}, app: {origin} }}]
                  limits:
                    - {{ name: user, per: [user], rate: 1000000/s }}
                    - {{ name: customer, per: [customer], rate: 1000000/s }}
                    - {{ name: total, rate: 1000000/s }}
                context: {{ keys: [{{ file: mesh.key }}] }}
                telemetry:
                  sample: 0.01
                  otlp: {{ endpoint: "http://{LOOPBACK}:{site.origin_port}/v1/traces" }}
            """
        case Job.CONTEXT:
            way_in, app = (f'"{LOOPBACK}:{port}"' for port in site.holding_ports)
            return f"""\
                inbound: {{ ports: [{{ listen: {way_in}, app: {app} }}] }}
                outbound: {{ listen: {listen} }}
                context: {{ keys: [{{ file: mesh.key }}] }}
                services:
                  {SERVICE}:
                    endpoints: [{origin}]
                    routes: [{{ match: "GET /customers/{{id}}", propagate: {{ ttl: 1h }} }}]
            """
        case _:
            assert_never(job)


def build_release() -> str:
    """Build nearside and return its path, which cargo's settings may put anywhere."""
    if not shutil.which("cargo"):
        raise BenchError("cargo was not found; install Rust, or pass --binary PATH")
    build = subprocess.run(
        ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"],
        cwd=REPOSITORY,
        stdout=subprocess.PIPE,
        text=True,
    )
    if build.returncode != 0:
        raise BenchError("cargo build failed")
    for message in map(json.loads, build.stdout.splitlines()):
        if message.get("executable") and message["target"]["name"] == Nearside.name:
            return str(message["executable"])
    raise BenchError("cargo built no nearside binary")
