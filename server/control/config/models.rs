//! What runs may spend on models, and how long they wait for them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use zeroshot_protocol::prices::Prices;
use zeroshot_protocol::spending::Cost;

use super::time_or_zero;

/// Every worker is sent the table.
const MAX_PRICES_BYTES: usize = 256 << 10;

#[derive(Args)]
#[command(next_help_heading = "Models")]
pub struct ModelOptions {
    /// What a run and its successors may spend before they wait
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_BUDGET", value_name = "DOLLARS")]
    pub run_budget: Option<Cost>,

    /// With --hosted, what each user's runs may spend in a month, unless an admin gives the user another budget
    #[arg(long, env = "ZEROSHOT_TARGET_USER_BUDGET", value_name = "DOLLARS")]
    pub user_budget: Option<Cost>,

    /// Prices that replace or add to the bundled ones: JSON, as {"MODEL": {"input", "cacheRead", "cacheWrite",
    /// "output"}}, in dollars for a million tokens
    #[arg(long, env = "ZEROSHOT_TARGET_PRICES", value_name = "FILE")]
    pub prices: Option<PathBuf>,

    /// How long a run waits for a provider's limit or outage
    #[arg(long, env = "ZEROSHOT_TARGET_PROVIDER_WAIT", value_name = "TIME", default_value = "6h")]
    #[arg(value_parser = time_or_zero)]
    pub provider_wait: Duration,
}

impl ModelOptions {
    pub fn read_prices(&self) -> anyhow::Result<Prices> {
        let Some(file) = &self.prices else { return Ok(Prices::default()) };
        let read = || {
            let text = std::fs::read_to_string(file)?;
            ensure!(text.len() <= MAX_PRICES_BYTES, "it has more than {} KiB", MAX_PRICES_BYTES >> 10);
            Prices::parse(&text).map_err(anyhow::Error::msg)
        };
        read().with_context(|| format!("cannot use {} (--prices)", file.display()))
    }
}
