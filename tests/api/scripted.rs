//! A scripted host that uses the real wire protocol. Its captures record until they are stopped, or
//! end immediately if their duration is zero.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use fleetcap_common::queue::{Address, SharedQueue, StartPosition};
use fleetcap_protocol::{
    model::{
        ApmStatus, App, AppRequirement, BootTime, CaptureId, CaptureState, Catalog, Digest,
        DurationMs, Labels, Phase, ProcessId, RESTORE_APM, RecipeSpec, Runtime, Secret,
        SwitchState, SwitchStatus,
    },
    wire::{
        ApmReport, ControllerMessage, DesiredState, Envelope, Heartbeat, HostInfo, HostKey,
        Incarnation, ObservedState, QueryKind, QueryResponse, QueryResult as WireResult,
        StatusReport,
    },
};
use reqwest::Method;
use tokio::task::JoinHandle;

use fleetcap_test_support::{as_array, json, wait_until};

use crate::{
    block_on,
    harness::{ApiResponse, Client, TestController, send_request},
};

const INCARNATION: Incarnation = Incarnation { number: 1, id: 1 };

pub struct HostState {
    pub labels: Labels,
    pub addresses: Vec<String>,
    pub catalog: Catalog,
    pub apps: Vec<App>,
    pub switch: Option<SwitchState>,
    /// The number of captures that the host has received.
    pub started_count: usize,
    pub is_shutting_down: bool,
    /// Suppresses reports until the host receives a query.
    pub is_muted: bool,
    captures: BTreeMap<CaptureId, ObservedState>,
}

pub struct ScriptedHost {
    pub name: String,
    pub client: Client,
    inner: Arc<FakeWorker>,
    task: JoinHandle<()>,
}

struct FakeWorker {
    key: HostKey,
    queue: SharedQueue,
    booted_at: Instant,
    state: Mutex<HostState>,
}

impl TestController {
    /// Starts a host and waits until it is online. Its `role` label is `name` up to the hyphen.
    pub fn start_host(&self, name: &str) -> ScriptedHost {
        self.start_host_with(name, self.read_join_token().secret.expose(), |_| {})
    }

    pub fn start_host_with(
        &self,
        name: &str,
        join_secret: &str,
        customize: impl FnOnce(&mut HostState),
    ) -> ScriptedHost {
        let secret = Secret::random();
        let mut state = HostState::new(name.split('-').next().unwrap());
        customize(&mut state);
        let enrollment =
            json!({"name": name, "key": secret, "labels": state.labels, "encrypted": true});
        self.with_token(join_secret).post("/worker/enrol", enrollment).assert_success();
        let (key, is_muted) = (HostKey::new(name.parse().unwrap(), secret), state.is_muted);
        let client = self.with_token(key.derive_bearer_token().expose());
        let (queue, state) = (self.queue.clone(), Mutex::new(state));
        let inner = Arc::new(FakeWorker { key, queue, booted_at: Instant::now(), state });
        let mut task = None;
        block_on(async { task = Some(tokio::spawn(inner.clone().run())) });
        if !is_muted {
            self.wait_for_online_status(name, true);
        }
        ScriptedHost { name: name.to_owned(), client, inner, task: task.unwrap() }
    }

    fn wait_for_online_status(&self, name: &str, is_online: bool) {
        wait_until(&format!("{name} is listed with online = {is_online}"), || {
            as_array(&self.get(&format!("/hosts?on=name={name}")).assert_success())[0]["online"]
                == is_online
        });
    }
}

impl ScriptedHost {
    pub fn lock_state(&self) -> std::sync::MutexGuard<'_, HostState> {
        self.inner.state.lock().unwrap()
    }

    /// Announces a shutdown, as a worker does, and waits until the host is offline.
    pub fn shut_down(&self, controller: &TestController) {
        self.lock_state().is_shutting_down = true;
        controller.wait_for_online_status(&self.name, false);
        self.task.abort();
    }

    /// Uploads `content[range]` as part of the artifact `name`.
    pub fn upload_range(
        &self,
        capture: &str,
        name: &str,
        content: &[u8],
        range: std::ops::Range<usize>,
    ) -> ApiResponse {
        let params = json!({
            "name": name, "size": content.len(), "sha256": Digest::from_content(content), "truncated": false,
            "offset": range.start,
        });
        self.put_artifact(capture, &params, &content[range])
    }

    pub fn upload(&self, capture: &str, name: &str, content: &[u8]) -> ApiResponse {
        self.upload_range(capture, name, content, 0..content.len())
    }

    pub fn put_artifact(
        &self,
        capture: &str,
        params: &serde_json::Value,
        body: &[u8],
    ) -> ApiResponse {
        let request =
            self.client.build_request(Method::PUT, &format!("/worker/captures/{capture}/artifact"));
        send_request(request.query(params).body(body.to_vec()))
    }
}

impl Drop for ScriptedHost {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl FakeWorker {
    async fn run(self: Arc<Self>) {
        let address = Address::Host(self.key.host().clone());
        let mut subscription = self.queue.subscribe(address, StartPosition::Oldest).await.unwrap();
        let receive_loop = async {
            loop {
                for payload in subscription.receive().await.unwrap() {
                    if let Ok(Ok(message)) =
                        Envelope::parse(&payload).map(|envelope| self.key.open_message(&envelope))
                    {
                        self.handle_message(message).await;
                    }
                }
            }
        };
        let heartbeat_loop = async {
            loop {
                self.send_report().await;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        tokio::join!(receive_loop, heartbeat_loop);
    }

    async fn handle_message(&self, message: ControllerMessage) {
        match message {
            ControllerMessage::Capture(desired) => {
                self.state.lock().unwrap().apply_desired_state(&desired)
            }
            ControllerMessage::Release(capture) => {
                drop(self.state.lock().unwrap().captures.remove(&capture))
            }
            ControllerMessage::Ping => {}
            ControllerMessage::Query(query) => {
                let result = self.state.lock().unwrap().answer_query(query.kind);
                let response =
                    QueryResponse { query_id: query.id, incarnation: INCARNATION, result };
                return self
                    .queue
                    .send(vec![(Address::Responses, self.key.seal_message(&response))])
                    .await
                    .unwrap();
            }
        }
        self.send_report().await;
    }

    async fn send_report(&self) {
        let clock = BootTime(self.booted_at.elapsed().as_millis() as u64 + 1_000_000);
        let Some(report) = self.state.lock().unwrap().build_report(clock) else { return };
        self.queue.send(vec![(Address::Reports, self.key.seal_message(&report))]).await.unwrap();
    }
}

impl HostState {
    fn new(role: &str) -> Self {
        let level = json!({"level": {
            "type": "integer", "description": "", "default": 1, "choices": [], "min": 1, "max": 5,
        }});
        let recipes = [
            RecipeSpec {
                params: serde_json::from_value(level).unwrap(),
                ..build_recipe_spec("plain")
            },
            RecipeSpec { can_snapshot: false, can_pause: false, ..build_recipe_spec("dump") },
            RecipeSpec {
                app: AppRequirement::Required,
                runtime: Some(Runtime::Dotnet),
                ..build_recipe_spec("cpu")
            },
            RecipeSpec { suspends_apm: true, ..build_recipe_spec("trace") },
            RecipeSpec { suspends_apm: true, restarts_app: true, ..build_recipe_spec("restart") },
            build_recipe_spec(RESTORE_APM),
        ];
        let recipes = recipes.map(|recipe| (recipe.name.clone(), recipe)).into();
        Self {
            labels: Labels::from([("role".into(), role.into())]),
            addresses: Vec::new(),
            catalog: Catalog {
                recipes,
                unavailable: BTreeMap::new(),
                max_duration: DurationMs::from_secs(3600),
            },
            apps: vec![build_app("shop", 10, Some(Runtime::Dotnet)), build_app("nginx", 11, None)],
            switch: Some(SwitchState::On),
            started_count: 0,
            is_shutting_down: false,
            is_muted: false,
            captures: BTreeMap::new(),
        }
    }

    fn apply_desired_state(&mut self, DesiredState { capture, start, control, .. }: &DesiredState) {
        self.started_count += usize::from(!self.captures.contains_key(capture));
        let is_done = control.stop || control.duration == DurationMs::ZERO;
        let observed = ObservedState {
            file_count: 0,
            capture: *capture,
            sequence: control.revision,
            revision: control.revision,
            applied: control.revision,
            phase: if is_done { Phase::Done } else { Phase::Recording },
            state: if is_done { CaptureState::Succeeded } else { CaptureState::Running },
            apm: match (start.may_suspend_apm, is_done) {
                (false, _) => ApmStatus::Untouched,
                (true, false) => ApmStatus::Off,
                (true, true) => ApmStatus::Restored,
            },
            held: false,
            recorded: true,
            deadline: None,
            snapshots: control.snapshots,
            error: None,
            warnings: Vec::new(),
            log: Some(format!("ran {}", start.recipe)),
        };
        self.captures.insert(*capture, observed);
    }

    fn answer_query(&mut self, kind: QueryKind) -> WireResult {
        self.is_muted = false;
        match kind {
            QueryKind::Apps { matching, .. } => {
                let mut apps = self.apps.clone();
                apps.retain(|app| matching.as_ref().is_none_or(|glob| glob.matches(app)));
                WireResult::Apps { apps, omitted: 0 }
            }
            QueryKind::Stop { .. } => WireResult::OpenCaptures(Vec::new()),
            QueryKind::Apm => WireResult::Apm(self.build_apm_report()),
            QueryKind::Catalog { known } => {
                let (digest, json) = self.serialize_catalog();
                WireResult::Catalog { digest, json: (known != Some(digest)).then_some(json) }
            }
        }
    }

    fn build_report(&self, clock: BootTime) -> Option<StatusReport> {
        let host_info = HostInfo {
            failed_undos: Vec::new(),
            version: fleetcap_common::setup::VERSION.to_owned(),
            os: "linux".to_owned(),
            labels: self.labels.clone(),
            addresses: self.addresses.clone(),
            catalog: self.serialize_catalog().0,
        };
        let heartbeat = Some(Heartbeat {
            host_info,
            apm: self.build_apm_report(),
            is_shutting_down: self.is_shutting_down,
        });
        let captures = self.captures.values().cloned().collect();
        (!self.is_muted).then_some(StatusReport {
            incarnation: INCARNATION,
            clock,
            heartbeat,
            captures,
        })
    }

    fn build_apm_report(&self) -> Option<ApmReport> {
        let state = self.switch?;
        let switch =
            SwitchStatus { app: None, state, age: DurationMs::ZERO, job: None, detail: None };
        Some(ApmReport { per_app: false, switches: vec![switch], hold: None })
    }

    fn serialize_catalog(&self) -> (Digest, String) {
        let json = serde_json::to_string(&self.catalog).unwrap();
        (Digest::from_content(json.as_bytes()), json)
    }
}

pub fn build_recipe_spec(name: &str) -> RecipeSpec {
    RecipeSpec {
        multi_process: false,
        name: name.to_owned(),
        description: String::new(),
        built_in: false,
        digest: Digest::from_content(name.as_bytes()),
        app: AppRequirement::Optional,
        runtime: None,
        process_tree: false,
        suspends_apm: false,
        restarts_app: false,
        pauses_app: false,
        overhead: Default::default(),
        can_snapshot: true,
        can_pause: true,
        start_timeout: DurationMs::from_secs(100),
        cleanup_timeout: DurationMs::from_secs(100),
        stop_timeout: DurationMs::from_secs(30),
        caveat: None,
        params: BTreeMap::new(),
    }
}

pub fn build_app(name: &str, pid: u32, runtime: Option<Runtime>) -> App {
    let process = ProcessId { pid, started: 1 };
    App { runtime, ..App::new(name.to_owned(), process) }
}
