"""Real projects, each with a script that installs its dependencies from this machine, with no network in between."""

import functools
import io
import json
import re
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
NPM_CI = "npm ci --ignore-scripts"
NO_VERSION = "0.0.0"
DEPENDENCY_KINDS = ["dependencies", "devDependencies", "optionalDependencies", "peerDependencies"]
# Debian adds this to jest and webpack. It fails on any Node but Debian's own.
DEBIAN_SEARCH_PATH = "process.config.variables.node_relative_path.split(':')"
# Debian's package has none of webpack's own tests.
WEBPACK_TEST = """
test("bundles one of its own files", async () => {
  const options = { mode: "production", entry: "./lib/util/memoize.js", output: { library: "memoize" } };
  const stats = await require("util").promisify(require("./lib"))(options);
  expect(stats.toJson().errors).toEqual([]);
}, 60000);
"""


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
    """This machine's own npm, with the packages that it bundles."""
    original = Path(shutil.which("npm") or "npm").resolve().parents[1]
    source = locked_copy(original, original, folder_for(rig, "npm"), ["dependencies"])
    return Project("npm", source, NPM_CI, "node bin/npm-cli.js --version")


@functools.cache
def webpack(rig: Rig) -> Project:
    """Debian's webpack, with those of its dependencies and development tools that Debian has."""
    folder = folder_for(rig, "webpack")
    manifest = json.loads((unpack_debian(["webpack"], folder / "alone") / "webpack/package.json").read_text())
    wanted = debian_names([*manifest["dependencies"], *manifest["devDependencies"]])
    unpacked = unpack_debian(with_dependencies(["webpack", *wanted], folder), folder / "all")
    # Some files are links to other Debian packages, and npm does not unpack links.
    modules = folder / "debian/node_modules"
    modules.parent.mkdir()
    call("cp", "--recursive", "--dereference", unpacked, modules, cwd=folder)
    built_in = set(call("node", "--print", "require('module').builtinModules.join(' ')", cwd=folder).split())
    for file in manifests_in(modules.parent):
        adapt_to_npm(file, modules.parent, built_in)
    source = locked_copy(modules / "webpack", modules.parent, folder, ["dependencies", "devDependencies"])
    (source / "bundle.test.js").write_text(WEBPACK_TEST)
    probe = [
        "npx --no -- jest --no-cache",
        # The default format needs a package that Debian only recommends.
        "npx --no -- eslint --no-eslintrc --env es2020 --format unix lib/util",
        "npx --no -- tsc --allowJs --noEmit --target es2020 --types estree lib/util/memoize.js",
    ]
    return Project("webpack", source, NPM_CI, " && ".join(probe))


def debian_names(packages: list[str]) -> list[str]:
    """Leaves out the npm packages that Debian does not have."""
    lines = re.findall(r"^(?:Package|Provides): (.*)", call("apt-cache", "dumpavail", cwd=Path("/")), re.MULTILINE)
    available = {entry.split()[0] for line in lines for entry in line.split(",")}
    return [name for package in packages if (name := f"node-{package.lstrip('@').replace('/', '-')}") in available]


def with_dependencies(packages: list[str], folder: Path) -> list[str]:
    """What apt would install on an empty machine, without native code such as Node itself."""
    simulate = ["apt-get", "install", "--simulate", "--no-install-recommends", "-o", "Dir::State::status=/dev/null"]
    plan = call(*simulate, "-o", "Dir::Cache::pkgcache=", *packages, cwd=folder)
    return re.findall(r"^Inst (\S+) .*\[all\]", plan, re.MULTILINE)


def unpack_debian(packages: list[str], folder: Path) -> Path:
    """Installs nothing. Returns the folder of their Node packages."""
    folder.mkdir()
    call("apt-get", "download", *packages, cwd=folder)
    for archive in list(folder.glob("*.deb")):
        call("dpkg-deb", "--extract", archive, ".", cwd=folder)
    return folder / "usr/share/nodejs"


def adapt_to_npm(file: Path, root: Path, built_in: set[str]) -> None:
    """Debian patches a package to use the packages and versions that it has, but seldom says so in the manifest."""
    required = set()
    for script in file.parent.rglob("*.js"):
        if script.is_file() and "node_modules" not in script.relative_to(file.parent).parts:
            code = script.read_text("latin-1")
            required.update(re.findall(r"""require\(["']((?:@[\w.-]+/)?\w[\w.-]*)["'/]""", code))
            if DEBIAN_SEARCH_PATH in code:
                script.write_text(code.replace(DEBIAN_SEARCH_PATH, "[]"), "latin-1")

    manifest = json.loads(file.read_text())
    # A few manifests have no version, or another package's name.
    manifest["name"] = file.parent.as_posix().rpartition("/node_modules/")[2]
    manifest.setdefault("version", NO_VERSION)
    names = {kind: [*manifest.get(kind, {})] for kind in DEPENDENCY_KINDS}
    declared = [*names["dependencies"], *names["optionalDependencies"], *names["peerDependencies"]]
    names["dependencies"] += sorted(required - {*declared, *built_in, manifest["name"]})
    places = [parent / "node_modules" for parent in file.parents if parent.is_relative_to(root)]
    for kind in DEPENDENCY_KINDS:
        manifest[kind] = {}
        for name in names[kind]:
            if found := [other for place in places if (other := place / name / "package.json").exists()]:
                manifest[kind][name] = json.loads(found[0].read_text()).get("version", NO_VERSION)
    file.write_text(json.dumps(manifest, indent=2))


def locked_copy(original: Path, root: Path, folder: Path, kinds: list[str]) -> Path:
    """Copies a project, and locks those kinds of its dependencies to a loopback registry of the packages in `root`."""
    source = shutil.copytree(original, folder / "source", ignore=shutil.ignore_patterns("node_modules"))
    registry = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Registry, directory=str(folder / "registry")))
    threading.Thread(target=registry.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{registry.server_port}"
    publish_packages(root, folder / "registry", url)

    manifest = json.loads((source / "package.json").read_text())
    kept = {key: manifest[key] for key in ["name", "version", "engines", *kinds]}
    (source / "package.json").write_text(json.dumps(kept))
    (source / ".npmrc").write_text(f"registry={url}\naudit=false\nfund=false\nupdate-notifier=false\n")
    (source / ".gitignore").write_text("node_modules\n/dist\n")
    call("npm", "install", "--package-lock-only", "--cache", folder / "cache", cwd=source)
    return source


def manifests_in(root: Path) -> list[Path]:
    return [*root.glob("**/node_modules/*/package.json"), *root.glob("**/node_modules/@*/*/package.json")]


def publish_packages(root: Path, registry: Path, url: str) -> None:
    versions: dict[str, dict[str, object]] = {}
    (registry / "-").mkdir(parents=True)
    for number, file in enumerate(manifests_in(root)):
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
