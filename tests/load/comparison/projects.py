"""Real projects, each with a script that installs its dependencies from this machine, with no network in between."""

import functools
import io
import json
import shutil
import subprocess
import tarfile
import threading
import urllib.request
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rig import Rig

DJANGO = "Django==5.2.7"
RIPGREP = "https://static.crates.io/crates/ripgrep/ripgrep-14.1.1.crate"
# The version of the image that `docker/Dockerfile` builds.
PYTHON_IN_IMAGE = "3.13"


@dataclass(frozen=True)
class Project:
    name: str
    source: Path
    install: str
    # Fails unless the dependencies work.
    probe: str


def call(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def folder_for(rig: Rig, name: str) -> Path:
    folder = rig.folder / "projects" / name
    folder.mkdir(parents=True)
    return folder


def unpack(archive: bytes, folder: Path) -> Path:
    """Returns the archive's one top folder."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        return folder / files.getnames()[0].split("/")[0]


@functools.cache
def django(rig: Rig) -> Project:
    """With the dependencies of its own tests, except the one that has no wheel."""
    folder = folder_for(rig, "django")
    call("/usr/bin/python3", "-m", "venv", "venv", cwd=folder)
    download = [folder / "venv/bin/pip", "download", "--quiet"]
    call(*download, "--no-deps", "--no-binary", "Django", DJANGO, cwd=folder)
    source = unpack(next(folder.glob("*.tar.gz")).read_bytes(), folder)
    wanted = (source / "tests/requirements/py3.txt").read_text().splitlines()
    (source / "requirements.txt").write_text("".join(f"{line}\n" for line in wanted if "pylibmc" not in line))
    (source / ".gitignore").write_text(".venv\n__pycache__\n")
    wheels = folder / "wheels"
    for version in [[], ["--python-version", PYTHON_IN_IMAGE]]:
        call(*download, *version, "--only-binary", ":all:", "--dest", wheels, "-r", "requirements.txt", cwd=source)
    install = f"python3 -m venv .venv && .venv/bin/pip install -q --no-index -f {wheels} -r requirements.txt"
    return Project("django", source, install, ".venv/bin/black --version && .venv/bin/python -c 'import django, numpy'")


class Registry(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@functools.cache
def npm(rig: Rig) -> Project:
    """This machine's own npm. The packages that it bundles are served by a registry on loopback."""
    folder = folder_for(rig, "npm")
    original = Path(shutil.which("npm") or "npm").resolve().parents[1]
    source = shutil.copytree(original, folder / "source", ignore=shutil.ignore_patterns("node_modules"))
    registry = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Registry, directory=str(folder / "registry")))
    threading.Thread(target=registry.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{registry.server_port}"
    publish_packages(original, folder / "registry", url)

    manifest = json.loads((source / "package.json").read_text())
    kept = {key: manifest[key] for key in ["name", "version", "engines", "dependencies"]}
    (source / "package.json").write_text(json.dumps(kept))
    (source / ".npmrc").write_text(f"registry={url}\naudit=false\nfund=false\nupdate-notifier=false\n")
    (source / ".gitignore").write_text("node_modules\n")
    call("npm", "install", "--package-lock-only", "--cache", folder / "cache", cwd=source)
    return Project("npm", source, "npm ci --ignore-scripts", "node bin/npm-cli.js --version")


def publish_packages(root: Path, registry: Path, url: str) -> None:
    versions: dict[str, dict[str, object]] = {}
    (registry / "-").mkdir(parents=True)
    files = [*root.glob("**/node_modules/*/package.json"), *root.glob("**/node_modules/@*/*/package.json")]
    for number, file in enumerate(files):
        manifest = json.loads(file.read_text())
        with tarfile.open(registry / f"-/{number}.tgz", "w:gz") as archive:
            archive.add(file.parent, "package", filter=lambda entry: None if "/node_modules" in entry.name else entry)
        manifest["dist"] = {"tarball": f"{url}/-/{number}.tgz"}
        versions.setdefault(manifest["name"], {})[manifest["version"]] = manifest
    for name, all_of_them in versions.items():
        (registry / name).parent.mkdir(exist_ok=True)
        (registry / name).write_text(json.dumps({"name": name, "dist-tags": {}, "versions": all_of_them}))


@functools.cache
def ripgrep(rig: Rig) -> Project:
    """Its install is a debug build, with this machine's toolchain."""
    folder = folder_for(rig, "ripgrep")
    with urllib.request.urlopen(RIPGREP) as reply:
        source = unpack(reply.read(), folder)
    (source / ".cargo").mkdir(exist_ok=True)
    (source / ".cargo/config.toml").write_text(call("cargo", "vendor", "--locked", folder / "crates", cwd=source))
    (source / ".gitignore").write_text("target\n")
    # The runs' users may be unable to reach the original.
    sysroot = Path(call("rustc", "--print", "sysroot", cwd=folder).strip())
    for part in ["bin", "lib"]:
        shutil.copytree(sysroot / part, folder / "toolchain" / part)
    call("chmod", "-R", "a+rX", folder, cwd=folder)
    install = f"PATH={folder}/toolchain/bin:$PATH cargo build --quiet --locked --offline"
    return Project("ripgrep", source, install, "target/debug/rg --version")
