//! The seccomp filter that sends a run's calls for new sockets to the broker, and the broker's end of it.
//! See seccomp_unotify(2).

use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc::{self, seccomp_data, sock_filter};

/// The same on every architecture.
const IO_URING_SETUP: u32 = 425;
/// Calls of the x32 ABI have this bit in their number.
const X32_BIT: u32 = 0x4000_0000;
/// The bits of a socket's type that are not flags.
const TYPE_MASK: u32 = 0xf;

#[cfg(target_arch = "x86_64")]
mod architecture {
    pub const NATIVE: u32 = 0xc000_003e;
    /// `socketcall`, `socket` and `setsockopt`.
    pub const SOCKET_CALLS_IN_32_BITS: &[u32] = &[102, 359, 366];
}

#[cfg(target_arch = "aarch64")]
mod architecture {
    pub const NATIVE: u32 = 0xc000_00b7;
    /// `socket` and `setsockopt`.
    pub const SOCKET_CALLS_IN_32_BITS: &[u32] = &[281, 294];
}

/// A call that a thread of the run is blocked in.
pub type Call = libc::seccomp_notif;

pub struct Listener {
    descriptor: OwnedFd,
    /// Whether a signal leaves a call alone once the broker has received it, as from Linux 5.19 on.
    holds_callers: bool,
}

impl Listener {
    /// Filters the calling thread, and all that it starts. None of them can set the IP option `fixed_option`.
    pub fn install(fixed_option: libc::c_int) -> nix::Result<Self> {
        match install(filter(fixed_option), libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
            Err(Errno::EINVAL) => Ok(Self { descriptor: install(filter(fixed_option), 0)?, holds_callers: false }),
            installed => Ok(Self { descriptor: installed?, holds_callers: true }),
        }
    }

    /// Waits for the next call.
    pub fn receive(&self) -> nix::Result<Call> {
        let data = seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = Call { id: 0, pid: 0, flags: 0, data };
        self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)?;
        Ok(call)
    }

    /// Lets the kernel carry out the call. That is safe only after a check of arguments that are not pointers.
    pub fn allow(&self, call: &Call) -> nix::Result<()> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.respond(libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags })
    }

    pub fn fail(&self, call: &Call, error: Errno) -> nix::Result<()> {
        self.respond(libc::seccomp_notif_resp { id: call.id, val: 0, error: -(error as i32), flags: 0 })
    }

    /// Ends the call with `file` as its result.
    pub fn return_file(&self, call: &Call, file: OwnedFd, close_on_exec: bool) -> nix::Result<()> {
        let mut addition = libc::seccomp_notif_addfd {
            id: call.id,
            // A caller that a signal could take away between two steps must get the file and the answer in one.
            flags: if self.holds_callers { 0 } else { libc::SECCOMP_ADDFD_FLAG_SEND as u32 },
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        let number = self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition)?;
        // This copy is closed before the caller goes on, or its own `close` would not close the socket.
        drop(file);
        if self.holds_callers {
            self.respond(libc::seccomp_notif_resp { id: call.id, val: number.into(), error: 0, flags: 0 })?;
        }
        Ok(())
    }

    fn respond(&self, mut response: libc::seccomp_notif_resp) -> nix::Result<()> {
        self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response)?;
        Ok(())
    }

    #[expect(unsafe_code)]
    fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<libc::c_int> {
        // SAFETY: Each caller above passes the structure that its request takes.
        Errno::result(unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }
}

#[expect(unsafe_code)]
fn install(mut instructions: Vec<sock_filter>, more_flags: libc::c_ulong) -> nix::Result<OwnedFd> {
    let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    // Before Linux 5.16, a filter would otherwise also turn on mitigations that slow the run down.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | more_flags;
    // SAFETY: The program and its instructions are valid for the call, which copies them.
    let outcome = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    let descriptor = Errno::result(outcome)? as RawFd;
    // SAFETY: The kernel has just opened it, and nothing else knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// Only `socket` of the native ABI reaches the broker, so the other ways to a socket are closed.
fn filter(fixed_option: libc::c_int) -> Vec<sock_filter> {
    let mut in_32_bits = vec![load(offset_of!(seccomp_data, nr))];
    for number in architecture::SOCKET_CALLS_IN_32_BITS.iter().chain([&IO_URING_SETUP]) {
        in_32_bits.extend(if_equal(*number, vec![refuse(Errno::ENOSYS)]));
    }

    let mut native = vec![load(offset_of!(seccomp_data, nr))];
    native.extend(branch(libc::BPF_JSET, X32_BIT, vec![refuse(Errno::ENOSYS)]));
    native.extend(if_equal(IO_URING_SETUP, vec![refuse(Errno::ENOSYS)]));
    native.extend(if_equal(libc::SYS_socket as u32, filter_socket()));
    native.extend(if_equal(libc::SYS_setsockopt as u32, filter_setsockopt(fixed_option)));

    let mut program = vec![load(offset_of!(seccomp_data, arch))];
    program.extend(if_equal(architecture::NATIVE, or_allow(native)));
    program.extend(or_allow(in_32_bits));
    program
}

/// Datagram sockets are left to the kernel. The C library asks about the machine's interfaces through Unix ones.
fn filter_socket() -> Vec<sock_filter> {
    let mask = sock_filter { code: (libc::BPF_ALU | libc::BPF_AND | libc::BPF_K) as u16, jt: 0, jf: 0, k: TYPE_MASK };
    let mut by_type = vec![load_argument(1), mask];
    for kind in [libc::SOCK_STREAM, libc::SOCK_SEQPACKET] {
        by_type.extend(if_equal(kind as u32, vec![finish(libc::SECCOMP_RET_USER_NOTIF)]));
    }

    let mut by_family = vec![load_argument(0)];
    for family in [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6] {
        by_family.extend(if_equal(family as u32, or_allow(by_type.clone())));
    }
    for family in [libc::AF_NETLINK, libc::AF_PACKET] {
        by_family.extend(if_equal(family as u32, vec![finish(libc::SECCOMP_RET_ALLOW)]));
    }
    by_family.push(refuse(Errno::EAFNOSUPPORT));
    by_family
}

fn filter_setsockopt(fixed_option: libc::c_int) -> Vec<sock_filter> {
    let mut by_option = vec![load_argument(2)];
    by_option.extend(if_equal(fixed_option as u32, vec![refuse(Errno::ENOPROTOOPT)]));
    let mut by_level = vec![load_argument(1)];
    by_level.extend(if_equal(libc::SOL_IP as u32, or_allow(by_option)));
    or_allow(by_level)
}

/// This loads the low half, since both architectures are little-endian.
fn load_argument(index: usize) -> sock_filter {
    load(offset_of!(seccomp_data, args) + index * size_of::<u64>())
}

fn refuse(error: Errno) -> sock_filter {
    finish(libc::SECCOMP_RET_ERRNO | error as u32)
}

fn load(offset: usize) -> sock_filter {
    sock_filter { code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16, jt: 0, jf: 0, k: offset as u32 }
}

fn finish(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

fn or_allow(mut instructions: Vec<sock_filter>) -> Vec<sock_filter> {
    instructions.push(finish(libc::SECCOMP_RET_ALLOW));
    instructions
}

fn if_equal(value: u32, body: Vec<sock_filter>) -> Vec<sock_filter> {
    branch(libc::BPF_JEQ, value, body)
}

/// Skips `body` unless the loaded word passes `test` against `value`.
fn branch(test: u32, value: u32, mut body: Vec<sock_filter>) -> Vec<sock_filter> {
    let code = (libc::BPF_JMP | test | libc::BPF_K) as u16;
    body.insert(0, sock_filter { code, jt: 0, jf: body.len() as u8, k: value });
    body
}
