//! The programs that the server starts for a run, which are this binary too.

use std::net::Ipv4Addr;

use clap::Parser;
use ipnet::Ipv4Net;

/// Parsed separately from the users' command line, whose parser takes longer to build than some of these take to run.
#[derive(Parser)]
pub enum Internal {
    Work {
        #[arg(long)]
        dial: Option<String>,
    },
    Keep {
        #[arg(long)]
        dial: String,
    },
    CloseRoutes {
        subnets: Vec<Ipv4Net>,
        #[arg(long)]
        except: Vec<Ipv4Addr>,
    },
    Reap,
}

impl Internal {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Work { dial } => zeroshot_worker::run_worker(dial),
            Self::Keep { dial } => zeroshot_worker::run_init(dial),
            Self::CloseRoutes { subnets, except } => zeroshot_worker::close_routes(&subnets, &except),
            Self::Reap => zeroshot_worker::run_forkserver(),
        }
    }
}
