//! How much a run on this server can access, which decides what only an admin may run.

use crate::error::ServiceError;
use crate::placement::Isolation;

#[derive(Clone, Copy, PartialEq)]
pub enum TrustLevel {
    /// A run can access only its own container.
    OwnContainer,
    /// A setup hook can access the storage and everyone's runs.
    AllFromSetup,
    /// Any run can access the storage and everyone's runs, for this reason.
    All(&'static str),
}

impl TrustLevel {
    pub fn of(isolation: Isolation, run_docker_host: Option<&str>) -> Self {
        if run_docker_host.is_some_and(|host| host.starts_with("unix://")) {
            return Self::All("runs have this machine's Docker daemon (--run-docker-host)");
        }
        match isolation {
            Isolation::Sandbox => {
                Self::All("this server was not started as root, and a sandbox under its own user has gaps")
            }
            Isolation::None => Self::All("this server was not started as root and has --placement process"),
            Isolation::User => Self::AllFromSetup,
            Isolation::Container => Self::OwnContainer,
        }
    }

    pub fn check_for_member(self, has_own_setup: bool) -> Result<(), ServiceError> {
        let message = match self {
            Self::All(why) => format!("only admins may have runs here: {why}, so a run could read everyone's secrets"),
            Self::AllFromSetup if has_own_setup => {
                "a setup hook is root beside everyone's secrets here, so only admins \
                may supply one. With --placement docker or kubernetes, anyone may"
                    .to_owned()
            }
            _ => return Ok(()),
        };
        Err(ServiceError::Forbidden(message))
    }
}
