//! Everything that a run needs, private to one test.

use std::ffi::OsStr;
use std::path::Path;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::agent::{Call, StandIn, Turn};
use super::api::Api;
use super::browser::Browser;
use super::client::Client;
use super::cluster::PodSettings;
use super::docker::stand_in_image;
use super::gate::Gate;
use super::git_host::GitHost;
use super::job::Job;
use super::key_witness::{KeyWitness, use_token_of};
use super::machine::{SYSTEM_PATH, tools};
use super::place::Place;
use super::proxy::Proxy;
use super::repository::Repository;
use super::rpc::{Rpc, resume_request};
use super::run::Run;
use super::server::{Launch, Server};
use super::team::ADMIN;
use super::tls::{Authority, HOST_NAMES};

/// A server, the client, a Git host with the repository `acme/app`, and a stand-in agent.
pub struct World {
    // First, so that it stops while the others are still there.
    pub server: Server,
    pub client: Client,
    pub agent: StandIn,
    pub repository: Repository,
    pub git: GitHost,
    pub authority: Authority,
    /// Maps [`HOST_NAMES`] to the Git host, once the server has been told to use it.
    pub proxy: Proxy,
    pub place: Place,
    pub pod_settings: Option<PodSettings>,
    key_witness: Option<KeyWitness>,
}

pub struct Builder {
    launch: Launch,
    decide: Box<dyn Fn(&Call) -> Turn + Send + Sync>,
    real_agents: bool,
    behind_proxy: bool,
    is_hosted: bool,
    notes_keys: bool,
    place: Place,
}

impl World {
    /// With default settings, and an agent that agrees to everything.
    pub fn start() -> Self {
        Self::with().start()
    }

    pub fn with_agent(decide: impl Fn(&Call) -> Turn + Send + Sync + 'static) -> Self {
        Self::with().agent(decide).start()
    }

    pub fn with() -> Builder {
        let decide = Box::new(|_: &Call| Turn::agree());
        let (launch, place) = (Launch::default(), Place::Process);
        Builder { launch, decide, real_agents: false, behind_proxy: false, is_hosted: false, notes_keys: false, place }
    }

    pub fn job(&self) -> Job {
        let job = Job::new(&self.client, &self.repository);
        if self.place != Place::Process { job.variable("TEST_ADDRESS", &self.agent.address()) } else { job }
    }

    /// A gate that a run can reach, wherever it is placed.
    pub fn gate(&self) -> Gate {
        Gate::closed_at(self.place.host())
    }

    pub fn api(&self) -> Api {
        Api(self.server.address)
    }

    pub fn browser(&self) -> Browser {
        Browser::at(&self.server.origin())
    }

    pub fn rpc(&self) -> Rpc {
        Rpc::open(self.server.address)
    }

    /// A socket on which a subscription has been accepted.
    #[track_caller]
    pub fn subscribe(&self, method: &str, params: Value) -> Rpc {
        let mut rpc = self.rpc();
        rpc.call(method, params).expect("the subscription is accepted");
        rpc
    }

    /// Stops the server and starts it again, at the same origin.
    pub fn restart(&mut self, signal: Signal) {
        self.server.stop(signal);
        self.server.start_again();
    }

    /// Submits by hand. The client can show such a run, but not resume it.
    #[track_caller]
    pub fn submit(&self, request: &Value) -> Run {
        self.client.run_with_id(&self.api().submit(request).accepted())
    }

    #[track_caller]
    pub fn resume_by_hand(&self, run: &Run, checkpoint_id: Option<&str>) -> Run {
        let receipt = self.rpc().call("run/resume", resume_request(&run.id, checkpoint_id)).unwrap();
        self.client.run_with_id(receipt["runId"].as_str().expect("a run ID"))
    }

    /// The key that reached OpenAI for the latest agent.
    pub fn last_key(&self) -> String {
        self.key_witness.as_ref().expect("a world that notes keys").last_key()
    }

    #[track_caller]
    pub fn assert_no_process_of(&self, run: &Run) {
        let left = self.server.processes_of(&run.id);
        assert!(left.is_empty(), "the run has ended, but these have not: {left:#?}");
    }
}

impl Builder {
    pub fn agent(self, decide: impl Fn(&Call) -> Turn + Send + Sync + 'static) -> Self {
        Self { decide: Box::new(decide), ..self }
    }

    /// The real Codex, Claude Code and Copilot. The proxy keeps them from reaching anything beyond loopback.
    pub fn real_agents(self) -> Self {
        Self { real_agents: true, ..self.behind_proxy() }
    }

    pub fn behind_proxy(self) -> Self {
        Self { behind_proxy: true, ..self }
    }

    /// For [`World::last_key`]. It comes after [`Self::agent`].
    pub fn noting_keys(self) -> Self {
        let decide = self.decide;
        let decide = Box::new(move |call: &Call| {
            use_token_of(call);
            decide(call)
        });
        Self { decide, notes_keys: true, behind_proxy: true, ..self }
    }

    pub fn hosted(self) -> Self {
        Self { is_hosted: true, ..self }.launch(Launch::hosted)
    }

    pub fn placed(self, place: Place) -> Self {
        Self { place, ..self }
    }

    pub fn by_ordinary_user(self) -> Self {
        self.launch(Launch::by_ordinary_user)
    }

    pub fn flag(self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.launch(|launch| launch.flag(name, value))
    }

    pub fn launch(self, change: impl FnOnce(Launch) -> Launch) -> Self {
        Self { launch: change(self.launch), ..self }
    }

    pub fn start(self) -> World {
        let authority = Authority::create();
        let git = GitHost::start(&authority, self.place.host());
        let repository = git.publish("acme/app", &[("README.md", "The app.\n")]);
        let names = HOST_NAMES.map(|name| format!("{name}:443"));
        let mut routes = Vec::from_iter(names.iter().map(|name| (name.as_str(), git.address())));
        let key_witness = self.notes_keys.then(|| KeyWitness::start(&authority));
        routes.extend(key_witness.as_ref().map(|witness| ("api.openai.com:443", witness.address())));
        let proxy = Proxy::mapping(self.place.host(), &routes);
        let agent = StandIn::start(self.place.host(), self.decide);
        // Runs with the real agents, or in a container, do not have this folder, and use the whole bundle.
        authority.install_fast_git(agent.folder());

        let agents: &Path = if self.real_agents { tools() } else { agent.folder() };
        let mut launch = self
            .launch
            // The tests need far less room than the reserve, and must not wait for it.
            .default_flag("--min-free-mib", "0")
            .default_flag("--ca-file", authority.certificate());
        let pod_settings = (self.place == Place::Kubernetes).then(PodSettings::create);
        launch = match self.place {
            Place::Process => launch.default_flag("--run-path", format!("{}:{SYSTEM_PATH}", agents.display())),
            // The tests' runs need little of their size, however much memory the machine has.
            Place::Docker => launch
                .flag("--placement", "docker")
                .default_flag("--run-image", stand_in_image())
                .default_flag("--max-runs", "8"),
            Place::Kubernetes => pod_settings.iter().fold(launch, |launch, pod_settings| pod_settings.set_up(launch)),
        };
        if self.behind_proxy {
            launch = launch.variable("HTTPS_PROXY", proxy.url()).variable("http_proxy", proxy.url());
            launch = launch.variable("NO_PROXY", self.place.host().to_string());
        }
        let server = Server::start(launch);
        let client = if self.is_hosted {
            let key = server.key_of(ADMIN);
            server.maintain(&["user", "role", ADMIN, "admin"]).succeeded();
            Client::hosted(&server.origin(), &authority, Some(&key))
        } else {
            Client::of(&server.origin(), &authority)
        };
        World { server, client, agent, repository, git, authority, proxy, place: self.place, pod_settings, key_witness }
    }
}
