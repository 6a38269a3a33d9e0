//! The settings of `--placement docker`. Pods have the image and the sizes too.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, value_parser};
use zeroshot_graph::Size;

use super::time_or_zero;

const MIB: f64 = (1 << 20) as f64;
const GIB: u64 = 1 << 30;

#[derive(Args, Clone)]
#[command(next_help_heading = "With --placement docker, and the image and sizes also with kubernetes")]
pub struct ContainerOptions {
    /// The socket of the Docker daemon, on this machine
    #[arg(long, env = "ZEROSHOT_TARGET_DOCKER_SOCKET", value_name = "FILE", default_value = "/var/run/docker.sock")]
    pub docker_socket: PathBuf,

    /// The image of runs' containers or pods [default: the server's own, or --worker-image]
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_IMAGE", value_name = "IMAGE")]
    pub run_image: Option<String>,

    /// The processors and memory of these or further sizes
    /// [default: small=2/4GiB,medium=4/8GiB,large=8/16GiB]
    #[arg(long, env = "ZEROSHOT_TARGET_SIZES", value_name = "SIZE=CPUS/MEMORY", value_delimiter = ',')]
    #[arg(value_parser = parse_size)]
    pub sizes: Vec<(Size, Limits)>,

    /// How many processes and threads a run may have
    #[arg(long, env = "ZEROSHOT_TARGET_MAX_PROCESSES", value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = value_parser!(u32).range(64..))]
    pub max_processes: u32,

    /// Leave containers their route to link-local addresses, where clouds serve this machine's credentials
    #[arg(long, env = "ZEROSHOT_TARGET_ALLOW_LINK_LOCAL", value_parser = BoolishValueParser::new())]
    pub allow_link_local: bool,

    /// Keep the result of a setup as an image, and for this long start runs from that instead of running it again
    #[arg(long, env = "ZEROSHOT_TARGET_CACHE_SETUPS", value_name = "TIME", default_value = "0s")]
    #[arg(value_parser = time_or_zero)]
    pub cache_setups: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub cpus: f64,
    pub memory_bytes: u64,
}

impl ContainerOptions {
    /// Whether the operator expects an image or limits.
    pub fn are_given(&self) -> bool {
        self.run_image.is_some() || !self.sizes.is_empty()
    }
}

fn parse_size(text: &str) -> Result<(Size, Limits), &'static str> {
    const FORM: &str = "it must have the form small=2/4GiB, with the memory in MiB or GiB";
    let (name, limits) = text.split_once('=').ok_or(FORM)?;
    let size = Size::try_from(name.trim().to_lowercase()).map_err(|_| FORM)?;
    let limits = limits.to_lowercase().replace(char::is_whitespace, "");
    let (cpus, memory) = limits.split_once('/').ok_or(FORM)?;
    let (amount, unit) = memory.split_at(memory.find(char::is_alphabetic).ok_or(FORM)?);
    let unit = match unit {
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB as f64,
        _ => return Err(FORM),
    };
    let cpus = cpus.parse::<f64>().map_err(|_| FORM)?;
    let bytes = amount.parse::<f64>().map_err(|_| FORM)? * unit;
    if !(0.1..=1e4).contains(&cpus) || !(64.0 * MIB..=1e15).contains(&bytes) {
        return Err("a run needs at least 0.1 processors and 64 MiB");
    }
    Ok((size, Limits { cpus, memory_bytes: bytes as u64 }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_as_people_write_it() {
        assert_eq!(
            parse_size(" Large = 0.5 / 1.5 GB\r"),
            Ok((Size::known("large"), Limits { cpus: 0.5, memory_bytes: 3 * GIB / 2 }))
        );
        for wrong in ["small=2/4096", "=2/4g", "small=2", "small=nan/4g", "small=2/1m", "small=2/4é"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
