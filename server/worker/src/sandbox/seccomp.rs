//! The seccomp filter that sends a run's calls for new sockets to the broker, and the broker's end of it.
//! See seccomp_unotify(2).

use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::libc::{self, seccomp_data, sock_filter};

/// The same on every architecture.
const IO_URING_SETUP: u32 = 425;
/// Calls of the x32 ABI have this bit in their number.
const X32_BIT: u32 = 0x4000_0000;

#[cfg(target_arch = "x86_64")]
mod architecture {
    pub const NATIVE: u32 = 0xc000_003e;
    /// `socketcall`, `socket`, `socketpair` and `setsockopt`.
    pub const SOCKET_CALLS_IN_32_BITS: &[u32] = &[102, 359, 360, 366];
}

#[cfg(target_arch = "aarch64")]
mod architecture {
    pub const NATIVE: u32 = 0xc000_00b7;
    /// `socket`, `socketpair` and `setsockopt`.
    pub const SOCKET_CALLS_IN_32_BITS: &[u32] = &[281, 288, 294];
}

/// A call that a thread of the run is blocked in.
pub type Call = libc::seccomp_notif;

pub struct Listener(OwnedFd);

impl Listener {
    /// Filters the calling thread, and all that it starts. None of them can set the IP option `fixed_option`.
    #[expect(unsafe_code)]
    pub fn install(fixed_option: libc::c_int) -> nix::Result<Self> {
        let mut instructions = filter(fixed_option);
        let program = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
        // Before Linux 5.16, a filter would otherwise also turn on mitigations that slow the run down.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: The program and its instructions are valid for the call, which copies them.
        let outcome = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
        let descriptor = Errno::result(outcome)? as RawFd;
        // SAFETY: The kernel has just opened it, and nothing else knows of it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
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
        self.respond(call, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
    }

    pub fn succeed(&self, call: &Call) -> nix::Result<()> {
        self.respond(call, 0, 0)
    }

    pub fn fail(&self, call: &Call, error: Errno) -> nix::Result<()> {
        self.respond(call, -(error as i32), 0)
    }

    /// Ends the call with a copy of `file` as its result.
    pub fn return_file(&self, call: &Call, file: BorrowedFd, close_on_exec: bool) -> nix::Result<()> {
        self.add(call, file, close_on_exec, libc::SECCOMP_ADDFD_FLAG_SEND as u32)?;
        Ok(())
    }

    /// Gives the caller a copy of `file`, and returns its number there.
    pub fn add_file(&self, call: &Call, file: BorrowedFd, close_on_exec: bool) -> nix::Result<RawFd> {
        self.add(call, file, close_on_exec, 0)
    }

    fn add(&self, call: &Call, file: BorrowedFd, close_on_exec: bool, flags: u32) -> nix::Result<RawFd> {
        let mut addition = libc::seccomp_notif_addfd {
            id: call.id,
            flags,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut addition)
    }

    fn respond(&self, call: &Call, error: i32, flags: u32) -> nix::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response)?;
        Ok(())
    }

    #[expect(unsafe_code)]
    fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<libc::c_int> {
        // SAFETY: Each caller above passes the structure that its request takes.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }
}

/// Only `socket` and `socketpair` of the native ABI reach the broker, so the other ways to a socket are closed.
fn filter(fixed_option: libc::c_int) -> Vec<sock_filter> {
    let missing = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
    let argument = |index: usize| load(offset_of!(seccomp_data, args) + index * size_of::<u64>());

    let mut in_32_bits = vec![load(offset_of!(seccomp_data, nr))];
    for number in architecture::SOCKET_CALLS_IN_32_BITS.iter().chain([&IO_URING_SETUP]) {
        in_32_bits.extend(if_equal(*number, vec![finish(missing)]));
    }

    let mut at_ip_level = vec![argument(2)];
    at_ip_level.extend(if_equal(fixed_option as u32, vec![finish(libc::SECCOMP_RET_ERRNO | libc::ENOPROTOOPT as u32)]));
    let mut setting_option = vec![argument(1)];
    setting_option.extend(if_equal(libc::SOL_IP as u32, or_allow(at_ip_level)));

    let mut native = vec![load(offset_of!(seccomp_data, nr))];
    native.extend(branch(libc::BPF_JSET, X32_BIT, vec![finish(missing)]));
    native.extend(if_equal(IO_URING_SETUP, vec![finish(missing)]));
    native.extend(if_equal(libc::SYS_socket as u32, vec![finish(libc::SECCOMP_RET_USER_NOTIF)]));
    native.extend(if_equal(libc::SYS_socketpair as u32, vec![finish(libc::SECCOMP_RET_USER_NOTIF)]));
    native.extend(if_equal(libc::SYS_setsockopt as u32, or_allow(setting_option)));

    let mut program = vec![load(offset_of!(seccomp_data, arch))];
    program.extend(if_equal(architecture::NATIVE, or_allow(native)));
    program.extend(or_allow(in_32_bits));
    program
}

/// Of an argument, this loads the low half, since both architectures are little-endian.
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
