//! What runs may reach on a server that is not root, and has neither containers nor pods.

use std::path::PathBuf;

use clap::Args;

#[derive(Args)]
#[command(next_help_heading = "Under an ordinary user")]
pub struct ConfinementOptions {
    /// A further file or folder that hooks and agents may read. Repeat it, or separate them with colons
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_READABLE", value_name = "PATH", value_delimiter = ':')]
    pub run_readable: Vec<PathBuf>,

    /// Likewise, to read and write. Every run shares it
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_WRITABLE", value_name = "PATH", value_delimiter = ':')]
    pub run_writable: Vec<PathBuf>,

    /// Let hooks and agents do all that this user can, as where the kernel cannot confine them
    #[arg(long, env = "ZEROSHOT_TARGET_UNCONFINED", value_parser = clap::builder::BoolishValueParser::new())]
    pub unconfined: bool,
}

impl ConfinementOptions {
    pub fn opens_folders(&self) -> bool {
        !self.run_readable.is_empty() || !self.run_writable.is_empty()
    }
}
