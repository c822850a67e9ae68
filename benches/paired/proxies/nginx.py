"""nginx."""

from pathlib import Path

from paired.cases import CUSTOMER_HEADER, LOOPBACK, SERVICE, Job
from paired.certificates import CIPHER, SERVICE_DNS_NAME, Credentials
from paired.proxies.base import Proxy, Site, plain

# The default of 1,000 requests a connection would have nginx reconnect all the time.
KEEP_ALIVE = "keepalive_requests 2000000000; keepalive_timeout 1h;"


class Nginx(Proxy):
    name = "nginx"
    install = "apt install nginx"
    version_flag = "-v"
    # Version 1.22 fails some gRPC calls on the connections that it keeps to the origin.
    lacks = frozenset({Job.GRPC, Job.TCP})

    def configure(self, job: Job, site: Site) -> list[str]:
        listen = f"listen {LOOPBACK}:{site.port}"
        unlisted = f"server {{ {listen} default_server; return 404; }}"
        settings = {
            Job.INBOUND: "",
            Job.OUTBOUND: unlisted,
            Job.HIT: f"""
                {unlisted}
                proxy_cache_path cache keys_zone=answers:1m inactive=1h use_temp_path=off;
                proxy_cache answers;
                proxy_cache_valid 200 1h;
                # Spares every hit an open, a stat and a close.
                open_file_cache max=16;
            """,
            Job.LIMITED: f"""
                limit_req_zone $http_{CUSTOMER_HEADER.replace("-", "_")} zone=customer:1m rate=1r/m;
                limit_req zone=customer;
                limit_req_status 429;
                # Below the log's level, or every refusal would write a line.
                limit_req_log_level info;
            """,
            # It speaks HTTP/1.1 onwards.
            Job.HTTP2: "",
        }[plain(job)]
        scheme = "https" if site.dials_tls else "http"
        options = "http2" if job is Job.HTTP2 else "ssl" if site.accepts_tls else ""
        http = f"""
            {settings}
            {_accept_tls(site.accepts_tls) if site.accepts_tls else ""}
            {_dial_tls(site.dials_tls) if site.dials_tls else ""}
            upstream origin {{
                server {LOOPBACK}:{site.origin_port};
                keepalive {2 * site.connections};
                {KEEP_ALIVE}
            }}
            server {{
                {listen} backlog=4096 {options};
                server_name {SERVICE};
                location / {{
                    proxy_pass {scheme}://origin;
                    # A large answer would otherwise go through a file.
                    proxy_max_temp_file_size 0;
                    proxy_http_version 1.1;
                    proxy_set_header Connection "";
                    proxy_set_header Host $http_host;
                }}
            }}
        """
        return nginx_command(self.program, site.directory, http, sockets=4 * site.connections + 64)


def _accept_tls(own: Credentials) -> str:
    return f"""
        ssl_protocols TLSv1.3;
        ssl_conf_command Ciphersuites {CIPHER};
        ssl_certificate {own.cert};
        ssl_certificate_key {own.key};
        ssl_client_certificate {own.ca};
        ssl_verify_client on;
        ssl_session_tickets off;
    """


def _dial_tls(own: Credentials) -> str:
    return f"""
        proxy_ssl_protocols TLSv1.3;
        proxy_ssl_conf_command Ciphersuites {CIPHER};
        proxy_ssl_certificate {own.cert};
        proxy_ssl_certificate_key {own.key};
        proxy_ssl_trusted_certificate {own.ca};
        proxy_ssl_verify on;
        proxy_ssl_name {SERVICE_DNS_NAME};
        proxy_ssl_session_reuse off;
    """


def nginx_command(program: str, directory: Path, http: str, sockets: int) -> list[str]:
    """Write a config around `http` that touches nothing outside `directory`."""
    config = directory / "nginx.conf"
    config.write_text(f"""
        daemon off;
        # The worker alone: a master and cache helpers would count shared pages again in RSS.
        master_process off;
        pid nginx.pid;
        error_log stderr warn;
        events {{ worker_connections {sockets}; }}
        http {{
            access_log off;
            {KEEP_ALIVE}
            client_body_temp_path temp;
            proxy_temp_path temp;
            fastcgi_temp_path temp;
            scgi_temp_path temp;
            uwsgi_temp_path temp;
            {http}
        }}
    """)
    return [program, "-e", "stderr", "-p", str(directory), "-c", str(config)]
