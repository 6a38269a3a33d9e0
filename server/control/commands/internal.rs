//! The programs that the server starts for a run, which are this binary too.

use clap::Parser;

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
    CloseLinkLocal,
    Reap,
}

impl Internal {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Work { dial } => zeroshot_worker::run_worker(dial),
            Self::Keep { dial } => zeroshot_worker::run_init(dial),
            Self::CloseLinkLocal => zeroshot_worker::close_link_local(),
            Self::Reap => zeroshot_worker::run_forkserver(),
        }
    }
}
