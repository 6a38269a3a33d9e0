//! The settings of `--placement docker`.

use std::path::PathBuf;

use clap::{Args, value_parser};
use zeroshot_graph::Size;

const MIB: f64 = (1 << 20) as f64;
const GIB: u64 = 1 << 30;

#[derive(Args, Clone)]
#[command(next_help_heading = "With --placement docker")]
pub struct ContainerOptions {
    /// The socket of the Docker daemon, on this machine
    #[arg(long, env = "ZEROSHOT_TARGET_DOCKER_SOCKET", value_name = "FILE", default_value = "/var/run/docker.sock")]
    pub docker_socket: PathBuf,

    /// The image of runs' containers [default: the server's own]
    #[arg(long, env = "ZEROSHOT_TARGET_RUN_IMAGE", value_name = "IMAGE")]
    pub run_image: Option<String>,

    /// The processors and memory of some or all sizes [default: small=2/4GiB,medium=4/8GiB,large=8/16GiB]
    #[arg(long, env = "ZEROSHOT_TARGET_SIZES", value_name = "SIZE=CPUS/MEMORY", value_delimiter = ',')]
    #[arg(value_parser = size)]
    sizes: Vec<(Size, Limits)>,

    /// How many processes and threads a run may have
    #[arg(long, env = "ZEROSHOT_TARGET_MAX_PROCESSES", value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = value_parser!(u32).range(64..))]
    pub max_processes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub cpus: f64,
    pub memory_bytes: u64,
}

impl ContainerOptions {
    pub fn limits(&self, size: Size) -> Limits {
        let default = match size {
            Size::Small => Limits { cpus: 2.0, memory_bytes: 4 * GIB },
            Size::Medium => Limits { cpus: 4.0, memory_bytes: 8 * GIB },
            Size::Large => Limits { cpus: 8.0, memory_bytes: 16 * GIB },
        };
        self.sizes.iter().rfind(|(given, _)| *given == size).map_or(default, |(_, limits)| *limits)
    }

    /// Whether the operator expects an image or limits.
    pub fn are_given(&self) -> bool {
        self.run_image.is_some() || !self.sizes.is_empty()
    }
}

fn size(text: &str) -> Result<(Size, Limits), &'static str> {
    const FORM: &str = "it must have the form small=2/4GiB, with the memory in MiB or GiB";
    let text = text.to_lowercase().replace(char::is_whitespace, "");
    let (name, (cpus, memory)) =
        text.split_once('=').and_then(|(name, rest)| Some((name, rest.split_once('/')?))).ok_or(FORM)?;
    let size =
        Size::ALL.into_iter().find(|size| size.as_str() == name).ok_or("the sizes are small, medium and large")?;
    let (amount, unit) = memory.split_at(memory.find(char::is_alphabetic).ok_or(FORM)?);
    let unit = match unit {
        "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => GIB as f64,
        _ => return Err(FORM),
    };
    let [cpus, amount] = [cpus, amount].map(|number| number.parse::<f64>().map_err(|_| FORM));
    let (cpus, bytes) = (cpus?, amount? * unit);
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
        assert_eq!(size(" Large = 0.5 / 1.5 GB\r"), Ok((Size::Large, Limits { cpus: 0.5, memory_bytes: 3 * GIB / 2 })));
        for wrong in ["small=2/4096", "huge=2/4g", "small=2", "small=nan/4g", "small=2/1m", "small=2/4é"] {
            assert!(size(wrong).is_err(), "{wrong}");
        }
    }
}
