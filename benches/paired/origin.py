"""The app behind both proxies: nginx, answering from memory and counting requests."""

from contextlib import ExitStack
from pathlib import Path

from paired import loopback
from paired.cases import BODY, GRPC_PATH, LARGE_BODY, LARGE_PATH, LOOPBACK
from paired.processes import Process
from paired.proxies.nginx import nginx_command

# Not compressed, and its length.
GRPC_PREFIX = len(BODY).to_bytes(5).decode()


class Origin:
    def __init__(
        self, stack: ExitStack, nginx: str, directory: Path, core: int, connections: int
    ) -> None:
        self.port, self.http2_port = loopback.free_ports(2)
        (directory / "large").write_text(LARGE_BODY)
        server = f"""
            server {{
                listen {LOOPBACK}:{self.port} backlog=4096;
                listen {LOOPBACK}:{self.http2_port} http2;
                location = {LARGE_PATH} {{ root {directory}; sendfile on; }}
                location = /v1/traces {{ return 200; }}
                # The mirror makes it read the request before it answers, as a gRPC server does.
                location = {GRPC_PATH} {{ mirror /nowhere; try_files /none @grpc; }}
                location = /nowhere {{ internal; return 204; }}
                location @grpc {{
                    default_type application/grpc;
                    add_trailer grpc-status 0;
                    return 200 "{GRPC_PREFIX}{BODY}";
                }}
                location = /status {{ stub_status; }}
                location /customers/small- {{ return 200 "{{}}"; }}
                location / {{
                    default_type text/plain;
                    # HAProxy and Envoy cache only what the origin says they may.
                    add_header Cache-Control max-age=3600;
                    return 200 "{BODY}";
                }}
            }}
        """
        argv = nginx_command(nginx, directory, server, sockets=8 * connections + 64)
        process = Process(stack, argv, core, directory / "log")
        process.wait_until(lambda: loopback.is_ok(self.port, "/status"))
        self._own_requests = 0

    def requests(self) -> int:
        """A counter of the requests that proxies have sent."""
        self._own_requests += 1
        _accepted, _handled, total = loopback.get(self.port, "/status").body.splitlines()[2].split()
        return int(total) - self._own_requests
