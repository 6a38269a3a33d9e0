"""Publishes the sample repository over HTTPS, under a throw-away certificate."""

import functools
import shutil
import ssl
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def publish(checkout: Path, certificate: Path, env: dict[str, str], address: str = "127.0.0.1") -> str:
    """Makes `checkout` a clone of the sample and writes the `certificate` to trust. Returns the URL."""

    def call(*command: str | Path) -> None:
        subprocess.run(command, cwd=checkout, env=env, check=True, capture_output=True, text=True)

    shutil.copytree(Path(__file__).with_name("sample"), checkout)
    key, hosted = certificate.with_suffix(".key"), checkout.with_name("hosted")
    call("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes",
         "-days", "1", "-subj", "/CN=demo", "-addext", f"subjectAltName=IP:{address}",
         "-keyout", key, "-out", certificate)

    # Git can fetch from plain files, once `update-server-info` has listed them.
    server = ThreadingHTTPServer((address, 0), functools.partial(QuietFiles, directory=str(hosted)))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"https://{address}:{server.server_port}/demo/calendar.git"

    call("git", "init", "--initial-branch", "main")
    call("git", "add", ".")
    call("git", "-c", "user.name=Demo", "-c", "user.email=demo@example.test", "commit", "--message", "Tell leap years")
    call("git", "clone", "--bare", ".", hosted / "demo/calendar.git")
    call("git", "-C", hosted / "demo/calendar.git", "update-server-info")
    call("git", "remote", "add", "origin", url)
    call("git", "fetch", "origin")
    call("git", "branch", "--set-upstream-to", "origin/main")
    return url
