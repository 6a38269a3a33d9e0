//! The settings of `--placement kubernetes`. The Helm chart gives them all.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{address, time};

#[derive(Args, Clone)]
#[command(next_help_heading = "With --placement kubernetes")]
pub struct PodOptions {
    /// The image of this release of the server, from which each pod takes its worker
    #[arg(long, env = "ZEROSHOT_TARGET_WORKER_IMAGE", value_name = "IMAGE")]
    pub worker_image: Option<String>,

    /// The address to listen on for workers
    #[arg(long, env = "ZEROSHOT_TARGET_LINK_LISTEN", value_name = "ADDRESS", default_value = "0.0.0.0:8081")]
    #[arg(value_parser = address)]
    pub link_listen: SocketAddr,

    /// Where pods reach that. It must stay the same through a restart
    #[arg(long, env = "ZEROSHOT_TARGET_LINK_ADDRESS", value_name = "HOST:PORT", value_parser = host_and_port)]
    pub link_address: Option<String>,

    /// The namespace of runs' Jobs [default: the server's own, or that of KUBECONFIG's context]
    #[arg(long, env = "ZEROSHOT_TARGET_POD_NAMESPACE", value_name = "NAME")]
    pub pod_namespace: Option<String>,

    /// A pod template in YAML or JSON, for node selectors, tolerations, a runtime class and the like
    #[arg(long, env = "ZEROSHOT_TARGET_POD_TEMPLATE", value_name = "FILE")]
    pub pod_template: Option<PathBuf>,

    /// How long a pod may wait for a node and its image, or be out of reach
    #[arg(long, env = "ZEROSHOT_TARGET_POD_TIMEOUT", value_name = "TIME", default_value = "10m", value_parser = time)]
    pub pod_timeout: Duration,
}

impl PodOptions {
    /// Whether the operator expects pods.
    pub fn are_given(&self) -> bool {
        self.worker_image.is_some()
            || self.link_address.is_some()
            || self.pod_namespace.is_some()
            || self.pod_template.is_some()
    }
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let is_usable = |(host, port): (&str, &str)| url::Host::parse(host).is_ok() && port.parse::<u16>().is_ok();
    let text = text.trim();
    if !text.rsplit_once(':').is_some_and(is_usable) {
        return Err("it must have the form HOST:PORT");
    }
    Ok(text.to_owned())
}
