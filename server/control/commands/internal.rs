//! The programs that the server starts for a run, which are this binary too.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use clap::Parser;
use ipnet::Ipv4Net;

/// Parsed separately from the users' command line, whose parser takes longer to build than some of these take to run.
#[derive(Parser)]
pub enum Internal {
    Work {
        #[arg(long)]
        dial: Option<String>,
        #[arg(long)]
        private_folder: Option<PathBuf>,
        #[arg(long)]
        mount_at: Option<PathBuf>,
    },
    Keep {
        #[arg(long)]
        dial: String,
    },
    CloseRoutes {
        subnets: Vec<Ipv4Net>,
        #[arg(long)]
        except: Vec<Ipv4Addr>,
        #[arg(long)]
        hold: bool,
    },
    Reap,
}

impl Internal {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Work { dial, private_folder, mount_at } => {
                zeroshot_worker::run_worker(dial, private_folder.as_deref(), mount_at.as_deref())
            }
            Self::Keep { dial } => zeroshot_worker::run_init(dial),
            Self::CloseRoutes { subnets, except, hold } => {
                zeroshot_worker::close_routes(&subnets, &except)?;
                if hold { zeroshot_worker::hold_namespace() } else { Ok(()) }
            }
            Self::Reap => zeroshot_worker::run_forkserver(),
        }
    }
}
