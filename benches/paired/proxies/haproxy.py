"""HAProxy."""

from paired.cases import CUSTOMER_HEADER, LOOPBACK, SERVICE, Job
from paired.certificates import CIPHER, SERVICE_DNS_NAME, Credentials
from paired.proxies.base import Proxy, Site, plain

TO_ORIGIN = "default_backend origin"
BY_HOST = f"use_backend origin if {{ req.hdr(host) -i {SERVICE} }}"
VERIFY_SERVICE = f"verifyhost {SERVICE_DNS_NAME} no-ssl-reuse"
LIMIT = f"""
    stick-table type string size 1k expire 1h store http_req_rate(1h)
    http-request track-sc0 req.hdr({CUSTOMER_HEADER})
    acl spent sc_http_req_rate(0) gt 1
    http-request return status 429 content-type text/plain string "Too Many Requests" if spent
"""
# Its own section, so it comes last. The store is allocated up front, so it is kept small.
CACHE = """
        http-request cache-use answers
        http-response cache-store answers
    cache answers
        total-max-size 1
        max-age 3600
"""


class Haproxy(Proxy):
    name = "haproxy"
    install = "apt install haproxy"
    version_flag = "-v"

    def configure(self, job: Job, site: Site) -> list[str]:
        frontend, backend = {
            Job.INBOUND: (TO_ORIGIN, ""),
            Job.OUTBOUND: (BY_HOST, ""),
            Job.HIT: (BY_HOST, CACHE),
            Job.LIMITED: (LIMIT + TO_ORIGIN, ""),
            Job.HTTP2: (TO_ORIGIN, ""),
            Job.GRPC: (TO_ORIGIN, ""),
            Job.TCP: (TO_ORIGIN, ""),
        }[plain(job)]
        accept = _tls(site.accepts_tls) if site.accepts_tls else ""
        dial = f"{_tls(site.dials_tls)} {VERIFY_SERVICE}" if site.dials_tls else ""
        origin = site.origin_port
        if job in (Job.HTTP2, Job.GRPC):
            accept, dial, origin = "proto h2", "proto h2", site.origin_http2_port
        config = f"""
            global
                nbthread 1
                maxconn {4 * site.connections + 64}
                # By default, it drops idle connections once a fifth of its sockets are in use.
                tune.pool-low-fd-ratio 100
                tune.pool-high-fd-ratio 100
            defaults
                mode {"tcp" if job is Job.TCP else "http"}
                timeout connect 5s
                timeout client 1h
                timeout server 1h
            frontend callers
                bind {LOOPBACK}:{site.port} {accept}
                {frontend}
            backend origin
                {"" if job is Job.TCP else "http-reuse always"}
                server origin {LOOPBACK}:{origin} {dial}
                {backend}
        """
        path = site.directory / "haproxy.cfg"
        # HAProxy refuses a file whose last line has no newline.
        path.write_text(config + "\n")
        return [self.program, "-db", "-f", str(path)]


def _tls(own: Credentials) -> str:
    return (
        f"ssl ssl-min-ver TLSv1.3 ciphersuites {CIPHER} no-tls-tickets "
        f"crt {own.cert} ca-file {own.ca} verify required"
    )
