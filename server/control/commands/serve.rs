//! The server's life: start, take over what the last one left unfinished, serve, stop.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::TaskTracker;
use tracing::{info, warn};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use zeroshot_protocol::link::{MinFree, Settings};

use crate::config::{LogFormat, PlacementKind, SYSTEM_PATH, Serve};
use crate::intake::Intake;
use crate::intake::triggers::Triggers;
use crate::placement::{Containers, FIRST_RUN_USER, Isolation, Placement, Pods, Processes, check_marker, confinement};
use crate::runs::{Budgets, Limits, Runs, Services, TimeLimits};
use crate::storage::{Storage, StorageLock};
use crate::store::{Ledger, Role, now};
use crate::team::{Team, TrustLevel};
use crate::webhook::Webhook;
use crate::workspaces::caches::{Caches, Setups};
use crate::workspaces::{Mirrors, Workspaces};
use crate::{network, router, web};

const USUAL_MAX_RUNS: u16 = 8;
/// Docker kills a container ten seconds after it asks it to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(9);
/// For followers to get their runs' last events.
const FOLLOWER_TIMEOUT: Duration = Duration::from_millis(300);

pub fn serve(options: Serve) -> anyhow::Result<()> {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    // kube logs each try that fails, without its cause. We tell the cause when we give up.
    let wanted =
        Targets::new().with_default(LevelFilter::INFO).with_target("kube_client::client::builder", LevelFilter::OFF);
    match options.log_format {
        LogFormat::Text => log.finish().with(wanted).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).finish().with(wanted).init(),
    }
    // A wide map or many followers need more descriptors than the customary 1,024.
    let (allowed, possible) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, allowed.max(possible.min(65_536)), possible)?;

    let is_root = nix::unistd::geteuid().is_root();
    let lock = StorageLock::take(options.storage.path.as_deref(), is_root)?;
    let storage = &lock.storage;
    ensure!(
        options.placement != PlacementKind::Process || !options.containers.are_given(),
        "--run-image and --sizes need --placement docker or kubernetes"
    );
    ensure!(
        options.placement == PlacementKind::Docker || options.containers.cache_setups.is_zero(),
        "--cache-setups needs --placement docker, since it keeps a setup's result as a Docker image"
    );
    ensure!(
        options.placement == PlacementKind::Kubernetes || !options.pods.are_given(),
        "--worker-image, --link-address and the --pod settings need --placement kubernetes"
    );
    // Not left to clap, for which a variable that had to be trimmed is only a default.
    ensure!(
        options.webhook_url.is_some() || (options.webhook_secret_file.is_none() && options.webhook_format.is_none()),
        "--webhook-secret-file and --webhook-format need --webhook-url"
    );
    ensure!(options.team.hosted || options.models.user_budget.is_none(), "--user-budget needs --hosted");
    let is_confined = options.placement == PlacementKind::Process && !is_root && !options.confinement.unconfined;
    ensure!(
        is_confined || !options.confinement.opens_folders(),
        "--run-readable and --run-writable are for an ordinary user's confined runs, with --placement process"
    );
    let mut settings = Settings {
        path: options.run_path.clone().unwrap_or_else(|| match std::env::var("PATH") {
            _ if options.placement != PlacementKind::Process => String::new(),
            Ok(own) if !is_root => {
                let folders = own.split(':').filter(|folder| folder.starts_with('/'));
                Vec::from_iter(folders.chain([SYSTEM_PATH])).join(":")
            }
            _ => SYSTEM_PATH.to_owned(),
        }),
        network: network::variables(options.ca_file.as_deref(), &storage.trusted_certificates())?,
        variables: BTreeMap::new(),
        docker_host: options.run_docker_host.clone(),
        memory_limit: None,
        confinement: None,
        setup_image: None,
        max_log_bytes: u64::from(options.max_log_mib) << 20,
        git_stall_timeout: options.git_stall_timeout,
        commit_author: options.commit_author.clone(),
        prices: options.models.read_prices()?,
        provider_wait: options.models.provider_wait,
    };
    if is_confined {
        settings.confinement = Some(confinement(&options, &settings.path, storage)?);
    }
    if storage.path().join("runs.sqlite3").exists() {
        warn!("this storage also holds the history of upstream's server, which is left as it is and not shown");
    }

    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(options, storage, settings, is_root));
    runtime.shutdown_background();
    outcome
}

async fn run(options: Serve, storage: &Storage, settings: Settings, is_root: bool) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut next_signal = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    // Bound first, so that a client that followed a run through the restart waits instead of being refused.
    let listener = TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {} (--listen)", options.listen))?;
    let address = listener.local_addr()?;
    let is_hosted = options.team.hosted;
    let network = settings.network.clone();
    let runs = tokio::select! {
        opened = open(&options, address, storage, settings, is_root) => Arc::new(opened?),
        () = next_signal() => {
            info!("stopping");
            return Ok(());
        }
    };
    if let Some(address) = options.metrics_listen {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address} (--metrics-listen)"))?;
        tokio::spawn(router::serve_metrics(listener, runs.clone())?);
    }
    runs.workspaces().start_retention(options.keep_succeeded).await?;
    runs.start_scheduler().await?;

    if runs.services.placement.isolation() == Isolation::None {
        warn!("hooks and agents can reach this user's files, the storage, the API and each other (--unconfined)");
    }
    if !address.ip().is_loopback() && !is_hosted {
        warn!("not listening on loopback alone: whoever can reach this port can run code as the server's user");
    }
    if let Some(host) = &options.run_docker_host {
        warn!("runs have a Docker daemon (--run-docker-host), and so are root on its host");
        if let Some(socket) = host.strip_prefix("unix://")
            && let Err(error) = tokio::fs::metadata(socket).await
        {
            warn!("there is no socket at {socket} yet (--run-docker-host), and runs need it: {error}");
        }
    }
    let intake = Intake::new(runs.clone(), network.clone());
    let triggers = Arc::new(Triggers::new(intake.clone(), options.public_origin.clone(), address.port()));
    tokio::spawn(triggers.clone().poll_until_closing(options.trigger_interval));
    let sockets = TaskTracker::new();
    let app = web::AppState {
        sockets: sockets.clone(),
        intake,
        triggers,
        network,
        runs: runs.clone(),
        port: address.port(),
        public_origin: options.public_origin,
        ping_interval: options.ping_interval,
        started_at: now(),
        clients: web::Clients::new(options.dialects),
    };
    // It serves to the last moment: a following client rides through a refused connection, but not through a 503.
    tokio::spawn(router::serve(listener, app)?);
    info!(
        %address,
        version = env!("CARGO_PKG_VERSION"),
        storage = %storage.path().display(),
        database = if options.storage.database.is_some() { "postgres" } else { "sqlite" },
        placement = options.placement.word(),
        max_runs = runs.services.max_runs,
        hosted = is_hosted,
        "listening"
    );
    next_signal().await;

    if !options.drain.is_zero() {
        info!("draining for up to {}; another signal stops at once", humantime::format_duration(options.drain));
        tokio::select! {
            _ = timeout(options.drain, runs.drain()) => {}
            () = next_signal() => {}
        }
    }
    info!("stopping");
    let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
    if timeout_at(deadline, runs.shut_down()).await.is_err() {
        warn!("some workspaces were not saved in time; the next start saves them");
    }
    let _ = timeout_at(deadline, storage.finish_deletions()).await;
    sockets.close();
    let _ = timeout(FOLLOWER_TIMEOUT, sockets.wait()).await;
    runs.ledger.close().await;
    Ok(())
}

/// It may wait long for a database or a cluster. It touches no run, so it can be given up at any point.
async fn open(
    options: &Serve,
    address: SocketAddr,
    storage: &Storage,
    settings: Settings,
    is_root: bool,
) -> anyhow::Result<Runs> {
    let ledger = Ledger::open(storage, options.storage.database.as_ref(), Role::Server).await?;
    let is_hosted = options.team.hosted;
    let is_team_storage = ledger.organization().await?.is_some() || tokio::fs::try_exists(storage.secret_key()).await?;
    ensure!(is_hosted || !is_team_storage, "this storage is a team's, and is never served open. Give --hosted");
    let server = check_marker(options.placement, storage, &ledger).await?;
    let own_path = if settings.path.is_empty() { SYSTEM_PATH } else { &settings.path }.to_owned();
    let for_mirrors = Settings { path: own_path, docker_host: None, confinement: None, ..settings.clone() };
    // A mirror is fetched from this machine's network, which a team that has containers keeps from its members.
    let days = if is_hosted && options.placement != PlacementKind::Process { 0 } else { 14 };
    let keep_mirrors = options.keep_mirrors.unwrap_or(Duration::from_hours(24 * days));
    let mirrors = Mirrors::open(for_mirrors, storage.clone(), is_root, keep_mirrors)?;
    let webhook = match options.webhook_url.clone() {
        Some(url) => {
            let secret = options.webhook_secret_file.as_deref();
            Some(Webhook::new(url, options.webhook_format, secret, &settings.network, ledger.clone())?)
        }
        None => None,
    };
    let network = settings.network.clone();
    let budgets = Budgets::new(settings.prices.clone(), options.models.run_budget, options.models.user_budget);
    let containers = options.containers.clone();
    let placement: Arc<dyn Placement> = match options.placement {
        PlacementKind::Process => Arc::new(Processes::new(settings, storage.clone(), is_root)?),
        PlacementKind::Docker => {
            let open_api = (!is_hosted).then_some(address);
            Arc::new(Containers::open(containers, server, open_api, settings, storage.clone()).await?)
        }
        PlacementKind::Kubernetes => {
            ensure!(
                is_hosted || address.ip().is_loopback(),
                "runs could reach an API that needs no credential at {address}. Give --hosted, or --listen on loopback"
            );
            Arc::new(Pods::open(options.pods.clone(), containers, server, settings, storage.clone()).await?)
        }
    };
    let trust = TrustLevel::of(placement.isolation(), options.run_docker_host.as_deref());
    let team = if is_hosted { Some(Team::open(ledger.clone(), storage, &options.team, trust).await?) } else { None };
    let fitting = placement.runs_that_fit().map_or(USUAL_MAX_RUNS, |runs| runs.min(USUAL_MAX_RUNS));
    let limits = Limits {
        budgets,
        time_limits: TimeLimits { hook: options.hook_timeout, preparation: options.preparation_timeout },
        max_runs: options.max_runs.unwrap_or(fitting),
        min_free_bytes: u64::from(options.min_free_mib) << 20,
    };
    let setups =
        placement.setup_images().map(|images| Setups::new(images, options.containers.cache_setups, options.caches));
    let likely_user = (placement.isolation() == Isolation::User).then_some(FIRST_RUN_USER);
    let caches = Caches::open(storage.clone(), options.caches, setups, limits.min_free_bytes, likely_user)?;
    let min_free = MinFree(limits.min_free_bytes);
    let workspaces = Workspaces::new(ledger.clone(), storage.clone(), placement.clone(), mirrors, caches, min_free);
    let services = Services::new(ledger.clone(), storage.clone(), team, placement, workspaces, network, limits);
    Ok(Runs::new(ledger, services, webhook))
}
