"""Made-up repositories, served by `git http-backend` over HTTPS under a throw-away certificate."""

import random
import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


class Repository:
    def __init__(self, folder: Path, url: str, commits: int) -> None:
        self.folder, self.url, self.commits, self.tip = folder, url, 0, ""
        folder.mkdir(parents=True)
        self._git("init", "--bare", "--initial-branch", "main")
        self._git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.add_commits(commits)
        # As a real host would have it, or a clone would time the host's search for deltas.
        self._git("repack", "-adf", "--write-bitmap-index")

    def add_commits(self, count: int) -> None:
        """Each rewrites one of 2,000 files of 1 KB."""
        stream = [f"reset refs/heads/main\nfrom {self.tip}\n"] if self.tip else []
        for number in range(self.commits, self.commits + count):
            text = random.Random(number).randbytes(512).hex()
            stream.append(f"commit refs/heads/main\n"
                          f"committer Load <load@example.test> {1_600_000_000 + number} +0000\n"
                          f"data <<END\nChange {number}\nEND\n"
                          f"M 644 inline src/{number % 50}/{number % 2000}.txt\ndata <<END\n{text}\nEND\n")
        self._git("fast-import", "--quiet", stdin="".join(stream))
        self.commits, self.tip = self.commits + count, self._git("rev-parse", "main")

    def add_files(self, files: dict[str, str]) -> None:
        """In one commit. No text may have a line `END`."""
        stream = ["commit refs/heads/main\ncommitter Load <load@example.test> 1700000000 +0000\n",
                  f"data <<END\nAdd files\nEND\nfrom {self.tip}\n"]
        stream += [f"M 644 inline {path}\ndata <<END\n{text}\nEND\n" for path, text in files.items()]
        self._git("fast-import", "--quiet", stdin="".join(stream))
        self.commits, self.tip = self.commits + 1, self._git("rev-parse", "main")

    def add_folder(self, folder: Path) -> None:
        """In one commit."""
        self._git("read-tree", self.tip)
        self._git("--work-tree", str(folder), "add", "--force", "--ignore-removal", ".")
        author = ["-c", "user.name=Load", "-c", "user.email=load@example.test"]
        self.tip = self._git(*author, "commit-tree", "-p", self.tip, "-m", "Add files", self._git("write-tree"))
        self._git("update-ref", "refs/heads/main", self.tip)
        self._git("repack", "-adf", "--write-bitmap-index")
        self.commits += 1

    def _git(self, *arguments: str, stdin: str = "") -> str:
        return subprocess.run(["git", *arguments], cwd=self.folder, env={"PATH": SYSTEM_PATH}, input=stdin,
                              check=True, capture_output=True, text=True).stdout.strip()


class GitHost(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder: Path, address: str = "127.0.0.1") -> None:
        super().__init__((address, 0), Backend)
        self.origin = f"https://{address}:{self.server_port}"
        self.root, self.certificate, key = folder / "hosted", folder / "ca.pem", folder / "ca.key"
        self.reply_sizes: list[int] = []
        subprocess.run(["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1",
                        "-nodes", "-days", "1", "-subj", "/CN=git", "-addext", f"subjectAltName=IP:{address}",
                        "-keyout", key, "-out", self.certificate], check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate, key)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name: str, commits: int) -> Repository:
        path = f"acme/{name}.git"
        return Repository(self.root / path, f"{self.origin}/{path}", commits)

    def publish_sample(self, checkout: Path, env: dict[str, str], project_file: str = "") -> str:
        """Makes `checkout` a clone of the sample repository. Returns its URL."""

        def git(*arguments: str | Path) -> None:
            subprocess.run(["git", *arguments], cwd=checkout, env=env, check=True, capture_output=True, text=True)

        path = "demo/calendar.git"
        url = f"{self.origin}/{path}"
        shutil.copytree(Path(__file__).with_name("sample"), checkout)
        if project_file:
            (checkout / ".zeroshot").mkdir()
            (checkout / ".zeroshot/project.toml").write_text(project_file)
        git("init", "--initial-branch", "main")
        git("add", ".")
        git("-c", "user.name=Demo", "-c", "user.email=demo@example.test", "commit", "--message", "Tell leap years")
        git("clone", "--bare", ".", self.root / path)
        git("remote", "add", "origin", url)
        git("fetch", "origin")
        git("branch", "--set-upstream-to", "origin/main")
        return url


class Backend(BaseHTTPRequestHandler):
    server: GitHost
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        env = {
            "PATH": SYSTEM_PATH, "GIT_PROJECT_ROOT": str(self.server.root), "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = subprocess.run(["git", "http-backend"], input=request, env=env, capture_output=True).stdout
        head, _, body = reply.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.server.reply_sizes.append(len(body))
        self.send_response(int(headers.pop("Status", "200").split()[0]))
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        # A run that fails during its setup ends its fetch.
        with suppress(OSError):
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass
