//! What a run of this server could get at, and so what only an admin may run.

use crate::error::ServiceError;
use crate::placement::Isolation;

#[derive(Clone, Copy, PartialEq)]
pub enum TrustLevel {
    OwnContainer,
    /// The storage and everyone's runs, from a setup hook.
    AllFromSetup,
    /// Likewise, from any run, for this reason.
    All(&'static str),
}

impl TrustLevel {
    pub fn of(isolation: Isolation, run_docker_host: Option<&str>) -> Self {
        match isolation {
            _ if run_docker_host.is_some_and(|host| host.starts_with("unix://")) => {
                Self::All("runs have this machine's Docker daemon (--run-docker-host)")
            }
            Isolation::Sandbox => {
                Self::All("this server was not started as root, and a sandbox under its own user has gaps")
            }
            Isolation::None => Self::All("this server was not started as root and has --placement process"),
            Isolation::User => Self::AllFromSetup,
            Isolation::Container => Self::OwnContainer,
        }
    }

    pub fn check_for_member(self, brings_setup: bool) -> Result<(), ServiceError> {
        Err(ServiceError::Forbidden(match self {
            Self::All(why) => format!("only admins may have runs here: {why}, so a run could read everyone's secrets"),
            Self::AllFromSetup if brings_setup => {
                "a setup hook is root beside everyone's secrets here, so only admins \
                may supply one. With --placement docker or kubernetes, anyone may"
                    .to_owned()
            }
            _ => return Ok(()),
        }))
    }
}
