"""SeaweedFS on loopback, behind a relay that counts downloads and can spoil them."""

import collections
import contextlib
import http.client
import http.server
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest
from filelock import FileLock

HOST, KEY, SECRET, BUCKET = "127.0.0.1", "test-key", "test-secret", "packs"
INSTALLED = Path(__file__).parents[2] / ".tools" / "seaweedfs"


def find_weed():
    if found := shutil.which("weed"):
        return found
    weed = INSTALLED / "bin" / "weed"
    with FileLock(f"{INSTALLED}.lock"):
        if not weed.exists():
            if not shutil.which("micromamba"):
                pytest.skip("needs SeaweedFS: put `weed`, or `micromamba` to install it, on PATH")
            channel = ["--override-channels", "-c", "conda-forge"]
            command = ["micromamba", "create", "-qy", "-p", INSTALLED, *channel, "seaweedfs"]
            # The Ray tests switch DNS off for their cluster, and the installer needs it.
            settings = {name: text for name, text in os.environ.items() if name != "RES_OPTIONS"}
            subprocess.run(command, check=True, env=settings)
    return weed


def free_ports(count):
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def seaweedfs():
    """Yields the port of the S3 gateway, once that takes a file."""
    weed = find_weed()
    roles = ("master", "volume", "filer", "s3")
    ports = dict(
        zip([f"{r}.port{s}" for r in roles for s in ("", ".grpc")], free_ports(8), strict=True)
    )
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        options = {
            **ports,
            **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind", "metricsIp"], HOST),
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": f"{folder}/filer.sock",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.config": f"{folder}/s3.json",
            "s3.port.iceberg": 0,
        }
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        environment = {**os.environ, "TMPDIR": folder, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            _await_bucket(server, ports, Path(log.name))
            yield ports["s3.port"]
        finally:
            server.kill()
            server.wait()
            for role in roles:  # It puts these in /tmp, whatever it is told.
                name = f"/tmp/seaweedfs-{role}-grpc-{ports[role + '.port.grpc']}.sock"
                Path(name).unlink(missing_ok=True)


def _await_bucket(server, ports, log):
    import s3fs

    port = ports["s3.port"]
    deadline, url = time.monotonic() + 120, f"http://{HOST}:{port}"
    client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url, skip_instance_cache=True)
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            for each in ports.values():
                socket.create_connection((HOST, each)).close()
            with contextlib.suppress(FileExistsError):
                client.mkdir(BUCKET)
            client.pipe_file(f"{BUCKET}/ready", bytes(100_000))
            return
        time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


class Relay(http.server.ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__((HOST, 0), _Handler)
        self.upstream, self.url = port, f"http://{HOST}:{self.server_port}"
        self.downloads = collections.Counter()
        self.faults = []  # for the next downloads of shards: "busy", "cut" or "flip"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, address):
        """Clients that are killed hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def relay(self):
        server, fault = self.server, None
        if self.command == "GET" and self.path.endswith(".arrow"):
            server.downloads[self.path.rpartition("/")[2]] += 1
            fault = server.faults.pop(0) if server.faults else None
        with contextlib.closing(http.client.HTTPConnection(HOST, server.upstream)) as upstream:
            upstream.request(self.command, self.path, headers=dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
        if fault == "busy":
            self.send_error(503)
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write({"cut": body[:100], "flip": b"?" + body[1:]}.get(fault, body))

    do_GET = do_HEAD = relay

    def log_message(self, *arguments):
        pass
