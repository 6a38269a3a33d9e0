//! Starts programs for which a system call fails, as on a kernel that lacks a feature.

use std::process::Command;
use std::{env, thread};

use nix::libc::{CLONE_NEWUSER, ENOSYS, EPERM, SYS_landlock_create_ruleset, SYS_unshare};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::process::Running;

#[derive(Clone, Copy, Default)]
pub enum Kernel {
    #[default]
    AsItIs,
    WithoutLandlock,
    WithoutUserNamespaces,
}

impl Kernel {
    pub fn start(self, command: &mut Command) -> Running {
        match self {
            Self::AsItIs => Running::start(command),
            Self::WithoutLandlock => start_without(SYS_landlock_create_ruleset, None, ENOSYS, command),
            Self::WithoutUserNamespaces => {
                let flag = CLONE_NEWUSER as u64;
                start_without(SYS_unshare, Some((SeccompCmpOp::MaskedEq(flag), flag)), EPERM, command)
            }
        }
    }
}

/// The system call `number` fails with `errno`, always or when its first argument matches.
pub fn start_without(number: i64, argument: Option<(SeccompCmpOp, u64)>, errno: i32, command: &mut Command) -> Running {
    let condition =
        argument.map(|(test, value)| SeccompCondition::new(0, SeccompCmpArgLen::Dword, test, value).unwrap());
    let rules =
        [(number, Vec::from_iter(condition.map(|condition| SeccompRule::new(vec![condition]).unwrap())))].into();
    let (refuse, architecture) = (SeccompAction::Errno(errno as u32), env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture).unwrap();
    // A filter stays with its thread, and with all that the thread starts.
    let start = || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        Running::start(command)
    };
    thread::scope(|scope| scope.spawn(start).join().unwrap())
}
