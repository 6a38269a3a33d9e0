//! What a run is kept from when the server has an ordinary user, as with the README's first command.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use testkit::api::DISCOVERY;
use testkit::machine::{NOBODY, SYSTEM_PATH, is_root, public_folder, set_mode};
use testkit::process::stdout_of;
use testkit::server::Launch;
use testkit::syscalls::Kernel;
use testkit::world::Builder;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

/// The home of the server's user.
struct Home(TempDir);

impl Home {
    /// Each of `files` is a path and its text. A text that begins with `#!` is a program, and one with `->` a link.
    fn with(files: &[(&str, &str)]) -> Self {
        let home = Self(public_folder());
        for (path, text) in files {
            let (path, text) = (home.path(path), text.replace('~', home.0.path().to_str().unwrap()));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("->") {
                Some(target) => symlink(target, &path).unwrap(),
                None => fs::write(&path, &text).unwrap(),
            }
            if text.starts_with("#!") {
                set_mode(&path, 0o755);
            }
        }
        if is_root() {
            stdout_of(Command::new("chown").args(["-hR", &format!("{NOBODY}:{NOBODY}")]).arg(home.0.path()));
        }
        home
    }

    fn path(&self, within: &str) -> PathBuf {
        self.0.path().join(within)
    }

    fn world(&self) -> Builder {
        let world = World::with().by_ordinary_user().agent(|_| Turn::agree().after_running(r#"eval "$PROBE""#));
        world.launch(|launch| launch.variable("HOME", self.0.path()))
    }
}

/// Runs `script` as setup, as startup and as an agent, and returns what it printed, which must be the same each time.
#[track_caller]
fn probe(world: &World, script: &str) -> Vec<String> {
    let run = world.job().variable("PROBE", script).setup(script).startup(script).run().succeeded();
    let of_agent = Vec::from_iter(world.agent.calls().last().unwrap().output.lines().map(String::from));
    assert_eq!([run.output_of("setup"), run.output_of("startup")], [of_agent.clone(), of_agent.clone()]);
    of_agent
}

/// Bash that names each of `paths` that it can read or write. They must exist.
fn reach(paths: &[impl AsRef<Path>]) -> String {
    let line = |path: &Path| {
        assert!(path.exists(), "{} should exist", path.display());
        format!("if (: <{0}) 2>/dev/null || test -w {0}; then echo reached {0}; fi\n", path.display())
    };
    paths.iter().map(|path| line(path.as_ref())).collect()
}

#[test]
fn hooks_and_agents_reach_neither_the_users_files_nor_the_storage_nor_the_server() {
    let home = Home::with(&[(".ssh/id", "made-up key"), (".bashrc", "")]);
    let world = home.world().start();
    let storage = world.server.storage();
    let paths = [home.path(".ssh/id"), home.path(".bashrc"), storage.join("ledger"), storage.join("lock")];
    let script = format!(
        "{}echo alias 2>/dev/null >>{bashrc} || true
         for file in /probe /usr/probe $ZEROSHOT_TOOLS/../probe; do ! touch $file 2>/dev/null || echo wrote $file; done
         grep -lsa -e '--lis[t]en' /proc/*/cmdline || true
         curl -sS {origin}{DISCOVERY} | grep -o run_user_rejected",
        reach(&paths),
        bashrc = home.path(".bashrc").display(),
        origin = world.server.origin(),
    );

    assert_eq!(probe(&world, &script), ["run_user_rejected"]);
    assert_eq!(fs::read_to_string(home.path(".bashrc")).unwrap(), "");
}

#[test]
fn the_users_own_client_reaches_the_api_while_a_run_is_live() {
    let home = Home::with(&[]);
    let (world, gate) = (home.world().start(), Gate::closed());
    world.job().startup(&gate).start();
    gate.wait_for_arrivals(1);
    // With another group, as after `newgrp`, the client's descriptors are hidden from the server.
    for group in [NOBODY, 0] {
        let mut curl = Command::new("curl");
        curl.args(["-sS", &format!("{}{DISCOVERY}", world.server.origin())]).env_clear();
        if is_root() {
            curl.uid(NOBODY).gid(group);
        }

        assert_contains(&stdout_of(&mut curl), "runPath");
    }
}

#[test]
fn a_runs_process_that_hides_its_descriptors_neither_gets_in_nor_keeps_the_user_out() {
    let home = Home::with(&[]);
    let (world, gate) = (home.world().start(), Gate::closed());
    let url = format!("{}{DISCOVERY}", world.server.origin());
    let hidden = format!(
        r#"python3 -c '
import ctypes, os, subprocess, urllib.error, urllib.request
PR_SET_DUMPABLE = 4
ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
try:
    print(urllib.request.urlopen("{url}").status, flush=True)
except urllib.error.HTTPError as error:
    print(error.code, flush=True)
subprocess.run(["bash", "-c", os.environ["GATE"]], check=True)'"#
    );
    let run = world.job().variable("PROBE", "").variable("GATE", &gate.to_string()).startup(hidden).start();
    gate.wait_for_arrivals(1);

    let mut curl = Command::new("curl");
    curl.args(["-sS", &url]).env_clear();
    if is_root() {
        curl.uid(NOBODY).gid(0);
    }
    assert_contains(&stdout_of(&mut curl), "runPath");
    gate.open();
    assert_eq!(run.wait().succeeded().output_of("startup"), ["403"]);
}

#[test]
fn a_run_gets_no_tcp_socket_without_the_mark() {
    let script = r#"python3 -c '
import ctypes, errno, socket
MARK, MPTCP, SMC, IO_URING_SETUP = 26, 262, 43, 425
def error_of(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
print(*(each.getsockopt(socket.SOL_IP, MARK) for each in (client, listener.accept()[0])))
print(error_of(lambda: client.setsockopt(socket.SOL_IP, MARK, 0)))
print(error_of(lambda: socket.socket(proto=MPTCP)), error_of(lambda: socket.socket(SMC)))
ctypes.CDLL(None, use_errno=True).syscall(IO_URING_SETUP, 1, None)
print(errno.errorcode[ctypes.get_errno()])'"#;

    let printed = probe(&Home::with(&[]).world().start(), script);

    assert_eq!(printed, ["1 1", "ENOPROTOOPT", "EPROTONOSUPPORT EAFNOSUPPORT", "ENOSYS"]);
}

#[test]
fn a_runs_sockets_keep_their_flags_and_their_network_namespace() {
    let script = r#"python3 -c '
import ctypes, os, socket
for family in socket.AF_INET, socket.AF_UNIX:
    for flags in 0, socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK:
        descriptor = ctypes.CDLL(None).socket(family, socket.SOCK_STREAM | flags, 0)
        print(os.get_inheritable(descriptor), os.get_blocking(descriptor))
print(all(socket.if_nametoindex(name) == index for index, name in socket.if_nameindex()))'
unshare -rn python3 -c 'import socket; print(socket.socket().connect_ex(("127.0.0.1", 9)))'"#;

    let printed = probe(&Home::with(&[]).world().start(), script);

    let unreachable = nix::libc::ENETUNREACH.to_string();
    assert_eq!(printed, ["True True", "False False", "True True", "False False", "True", &unreachable]);
}

#[test]
fn the_sockets_of_the_users_session_are_closed_and_a_runs_own_work() {
    let (home, session) = (Home::with(&[]), public_folder());
    let (path, name) = (session.path().join("agent.sock"), session.path().display().to_string());
    let address = SocketAddr::from_abstract_name(&name).unwrap();
    let _listeners = [UnixListener::bind(&path).unwrap(), UnixListener::bind_addr(&address).unwrap()];
    set_mode(&path, 0o777);
    let script = format!(
        r#"python3 -c '
import os, socket
own = [socket.create_server(address, family=socket.AF_UNIX) for address in ("/tmp/own.sock", "\0own")]
for address in "{}", "\0{name}", "/tmp/own.sock", "\0own":
    print(socket.socket(socket.AF_UNIX).connect_ex(address) == 0)
os.remove("/tmp/own.sock")'"#,
        path.display()
    );

    assert_eq!(probe(&home.world().start(), &script), ["False", "False", "True", "True"]);
}

#[test]
fn a_run_sees_nothing_of_another() {
    let home = Home::with(&[]);
    let (world, gate) = (home.world().start(), Gate::closed());
    let working = format!("echo private | tee ~/notes $TMPDIR/notes $ZEROSHOT_TOOLS/notes /tmp/notes; {gate}");
    world.agent.once("neighbour", Turn::agree().after_running(working));
    let neighbour = world.job().runtime(json!({"model": "neighbour"})).start();
    gate.wait_for_arrivals(1);
    let agent = world.agent.only_call();
    let mut paths =
        Vec::from_iter(["HOME", "TMPDIR", "ZEROSHOT_TOOLS"].map(|name| Path::new(&agent.env[name]).join("notes")));
    paths.push(agent.directory.join("README.md"));
    let paths = Vec::from_iter(paths.iter().map(|path| world.server.path_in_storage(&neighbour.id, path)));

    let script = reach(&paths)
        + "cat /tmp/notes $ZEROSHOT_TOOLS/notes 2>/dev/null || true; grep -lsa 'neighbou[r]' /proc/*/cmdline || true";

    assert_eq!(probe(&world, &script), [""; 0]);
}

#[test]
fn programs_that_are_installed_under_the_home_work_and_their_neighbours_stay_closed() {
    let home = Home::with(&[
        (".local/bin/native", "->~/.local/share/native/versions/2/run"),
        (".local/share/native/versions/2/run", "#!/bin/sh\ncat ~/.local/share/native/greeting"),
        (".local/share/native/greeting", "native\n"),
        (".local/share/keyrings/login", "made-up key"),
        (".nvm/current", "->versions/node/v22"),
        (".nvm/versions/node/v22/bin/packaged", "->../lib/node_modules/packaged/cli"),
        (".nvm/versions/node/v22/lib/node_modules/packaged/cli", "#!/bin/sh\necho packaged"),
        (".cargo/bin/scripted", "#!~/.venvs/tool/bin/shell\ncat ~/.venvs/tool/lib/greeting"),
        (".cargo/credentials.toml", "made-up token"),
        (".venvs/tool/bin/shell", "->/bin/sh"),
        (".venvs/tool/lib/greeting", "scripted\n"),
        (".local/share/native/credentials/login", "made-up key"),
        (".cargo/bin/launched", "#!/bin/sh\ncat $HOME/.rustup/greeting"),
        (".rustup/greeting", "launched\n"),
        ("shop/bin/serve", "#!/bin/sh"),
        ("shop/conf/production", "made-up password"),
        ("loose", "#!/bin/sh\necho loose"),
        ("diary", "private"),
    ]);
    let mut world = home.world().start();
    let mut path = Vec::from_iter(
        [".local/bin", ".nvm/current/bin", ".cargo/bin", "shop/bin", ""].map(|folder| home.path(folder)),
    );
    path.push(world.agent.folder().to_owned());
    world.server.stop(Signal::SIGTERM);
    world
        .server
        .start_again_with("--run-path", format!("{}:{SYSTEM_PATH}", std::env::join_paths(path).unwrap().display()));
    let closed = [
        ".local/share/keyrings/login",
        ".local/share/native/credentials/login",
        ".cargo/credentials.toml",
        "shop/conf/production",
        "diary",
    ]
    .map(|file| home.path(file));
    let script =
        reach(&closed) + &format!("native; packaged; scripted; loose; test ! -w {}", home.path("loose").display());

    assert_eq!(probe(&world, &script), ["native", "packaged", "scripted", "loose"]);
    assert_eq!(
        world.job().variable("PROBE", "").startup("launched").run().succeeded().output_of("startup"),
        ["launched"]
    );
}

#[test]
fn the_operator_opens_further_folders_but_never_the_storage_in_them() {
    let home = Home::with(&[("notes", "shared\n"), ("cache/.keep", "")]);
    let world = home.world().flag("--storage", home.path("storage"));
    let world = world.flag("--run-readable", home.path("")).flag("--run-writable", home.path("cache")).start();
    let (notes, cache) = (home.path("notes"), home.path("cache/made"));
    let script = reach(&[home.path("storage/ledger")])
        + &format!("cat {0}; test ! -w {0}; echo made >{1}", notes.display(), cache.display());

    assert_eq!(probe(&world, &script), ["shared"]);
    assert_eq!(fs::read_to_string(cache).unwrap(), "made\n");
}

#[test]
fn folders_that_would_let_a_run_out_cannot_be_opened() {
    let home = Home::with(&[("tools/bin/git", "#!/bin/sh")]);
    let launch = Launch::default().by_ordinary_user().flag("--run-path", home.path("tools/bin"));

    assert_contains(&launch.clone().flag("--run-writable", home.path("tools")).refusal(), "on the server's PATH");
    assert_contains(&launch.flag("--run-readable", "/tmp").refusal(), "other runs' credentials");
}

#[test]
fn the_server_follows_no_link_of_a_runs_out_of_its_folders() {
    let home = Home::with(&[("project/notes", "")]);
    let world = home.world().start();
    let startup = format!("rm -r .git; ln -s {} .git", home.path("project").display());

    let run = world.job().template("software-change --delivery none").startup(startup).run().succeeded();

    assert_contains(&run.log(), "Cannot write .git/zeroshot-review.json");
    assert_eq!(home.path("project").read_dir().unwrap().count(), 1);
}

#[test]
fn a_kernel_that_cannot_confine_is_refused_unless_that_is_waived_by_name() {
    for kernel in [Kernel::WithoutLandlock, Kernel::WithoutUserNamespaces] {
        let refusal = Launch::default().by_ordinary_user().on_kernel(kernel).refusal();
        let world = World::with().by_ordinary_user().launch(|launch| launch.on_kernel(kernel));
        let world = world.launch(|launch| launch.subcommand("serve --unconfined")).start();

        assert_contains(&refusal, "--unconfined");
        assert_lacks(&refusal, "listening");
        assert_contains(&world.server.log(), "can reach this user's files");
        world.job().run().succeeded();
    }
}
