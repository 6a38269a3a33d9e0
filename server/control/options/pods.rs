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
    #[arg(long, env = "ZEROSHOT_TARGET_LINK_ADDRESS", value_name = "HOST:PORT")]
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
