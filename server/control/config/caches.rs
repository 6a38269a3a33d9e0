//! How much the hooks' caches keep, and for how long.

use std::time::Duration;

use clap::Args;

use super::time_or_zero;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Caches")]
pub struct CacheOptions {
    /// The room for what installs have made and hooks have downloaded. With 0 nothing is cached
    #[arg(long, env = "ZEROSHOT_TARGET_CACHE_MIB", value_name = "N", default_value_t = 10_240)]
    pub cache_mib: u32,

    /// How long after it was made a cache entry is used. With 0s nothing is cached
    #[arg(long, env = "ZEROSHOT_TARGET_KEEP_CACHES", value_name = "TIME", default_value = "7d")]
    #[arg(value_parser = time_or_zero)]
    pub keep_caches: Duration,
}

impl CacheOptions {
    pub fn max_bytes(self) -> u64 {
        u64::from(self.cache_mib) << 20
    }

    pub fn are_on(self) -> bool {
        self.cache_mib > 0 && !self.keep_caches.is_zero()
    }
}
