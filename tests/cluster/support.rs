//! What the tests are written in: the cluster, a namespace in it, and load.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use serde_json::{Value, json};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/nearside");
const PATIENCE: Duration = Duration::from_mins(3);

static CONTROL_PLANE: RwLock<()> = RwLock::new(());
static IS_INSTALLED: Mutex<bool> = Mutex::new(false);

pub fn image(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("set {variable}, and a cluster that you can spare"))
}

/// `command` is split at spaces. Gives standard output and error, as `Err` if it failed.
pub fn try_run(command: &str, input: &str) -> Result<String, String> {
    let mut child = spawn(command);
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    if output.status.success() { Ok(text) } else { Err(text) }
}

pub fn run(command: &str) -> String {
    try_run(command, "").unwrap_or_else(|said| panic!("`{command}` failed: {said}"))
}

pub fn binary() -> String {
    std::env::var("NEARSIDE_BINARY").unwrap_or_else(|_| env!("CARGO_BIN_EXE_nearside").to_owned())
}

/// Its exit status, and its standard output and error.
pub fn nearside(arguments: &str) -> (i32, String) {
    let output = spawn(&format!("{} {arguments}", binary())).wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    )
}

pub fn nearside_json(arguments: &str) -> Value {
    let said = nearside(&format!("{arguments} --json")).1;
    serde_json::from_str(said.lines().next().unwrap_or_default())
        .unwrap_or_else(|_| panic!("`{arguments}`: {said}"))
}

fn spawn(command: &str) -> Child {
    let mut words = command.split_whitespace();
    let mut process = Command::new(words.next().unwrap());
    process
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Gives how long it took.
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) -> Duration {
    let began = SystemTime::now();
    while !holds() {
        assert!(began.elapsed().unwrap() < PATIENCE, "no {what} in time");
        // Each look runs kubectl, which would take the CPU from what is waited for.
        let pause = began.elapsed().unwrap() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(100), Duration::from_secs(1)));
    }
    began.elapsed().unwrap()
}

/// Installs or upgrades.
pub fn helm(values: &Value) {
    try_helm(values, "--wait").unwrap_or_else(|said| panic!("{said}\n{}", control_logs()));
    // Helm does not wait for the old replicas, which answer the webhooks until they have gone.
    let leaving = "kubectl get pods -n nearside -o jsonpath={.items[*].metadata.deletionTimestamp}";
    eventually("end of the old replicas", || run(leaving).is_empty());
}

pub fn try_helm(values: &Value, flags: &str) -> Result<String, String> {
    let command = format!(
        "helm upgrade --install nearside {CHART} -n nearside --create-namespace -f - {flags}"
    );
    try_run(&command, &with(image_values("NEARSIDE_IMAGE"), values).to_string())
}

pub fn image_values(variable: &str) -> Value {
    let image = image(variable);
    let (repository, tag) = image.rsplit_once(':').unwrap();
    json!({ "image": { "repository": repository, "tag": tag } })
}

fn control_logs() -> String {
    let logs = try_run("kubectl logs -n nearside -l app.kubernetes.io/name=nearside --tail 30", "");
    logs.unwrap_or_else(|said| said)
}

fn unique(name: &str) -> String {
    format!("{name}-{:04x}", rand::random::<u16>())
}

enum Turn {
    Shared(#[expect(dead_code, reason = "held")] RwLockReadGuard<'static, ()>),
    Alone(#[expect(dead_code, reason = "held")] RwLockWriteGuard<'static, ()>),
    Borrowed,
}

/// Has opted in, and has the pods `meshed` and `plain` to call from. Deleted when dropped.
pub struct Namespace {
    pub name: String,
    turn: Turn,
}

impl Namespace {
    pub fn new(name: &str) -> Self {
        Self::made_by_page(&unique(name)).create()
    }

    /// A second one for the same test, within the first one's turn.
    pub fn beside(_first: &Self, name: &str) -> Self {
        Self { name: unique(name), turn: Turn::Borrowed }.create()
    }

    /// For a test that changes the control plane, which the next test puts back.
    pub fn alone(name: &str) -> Self {
        Self::alone_as(&unique(name))
    }

    pub fn alone_as(name: &str) -> Self {
        Self::await_turn(name, Turn::Alone(CONTROL_PLANE.write())).create()
    }

    /// It does not exist yet.
    pub fn made_by_page(name: &str) -> Self {
        Self::await_turn(name, Turn::Shared(CONTROL_PLANE.read()))
    }

    fn await_turn(name: &str, turn: Turn) -> Self {
        let mut is_installed = IS_INSTALLED.lock().unwrap_or_else(PoisonError::into_inner);
        if !*is_installed {
            // The last test may have left policies that these values do not fit.
            helm(&json!({ "preflight": false }));
        }
        *is_installed = matches!(turn, Turn::Shared(_));
        drop(is_installed);
        run(&format!("kubectl delete namespace {name} --ignore-not-found"));
        Self { name: name.to_owned(), turn }
    }

    fn create(self) -> Self {
        run(&format!("kubectl create namespace {}", self.name));
        run(&format!("kubectl label namespace {} nearside.io/inject=enabled", self.name));
        eventually("service account", || self.try_kubectl("get serviceaccount default").is_ok());
        self
    }

    /// For a test that was alone, and has left the control plane as it was.
    pub fn keep_control_plane(self) {
        assert!(matches!(self.turn, Turn::Alone(_)));
        *IS_INSTALLED.lock().unwrap_or_else(PoisonError::into_inner) = true;
    }

    pub fn with_callers(self) -> Self {
        self.apply(&[
            pod("meshed", &json!({})),
            pod(
                "plain",
                &json!({ "metadata": { "labels": { "nearside.io/inject": "disabled" } } }),
            ),
        ]);
        self.await_pods();
        self
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        try_run(&format!("kubectl -n {} {arguments}", self.name), "")
    }

    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments)
            .unwrap_or_else(|said| panic!("`kubectl {arguments}` failed: {said}"))
    }

    pub fn read(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} -o json"))).unwrap()
    }

    pub fn try_apply(&self, flags: &str, manifests: &str) -> Result<String, String> {
        try_run(&format!("kubectl -n {} apply -f - {flags}", self.name), manifests)
    }

    pub fn apply(&self, objects: &[Value]) {
        self.try_apply(
            "",
            &json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string(),
        )
        .unwrap();
    }

    /// While the control plane is down.
    pub fn apply_unchecked(&self, objects: &[Value]) {
        let set_policy = |value: &str| {
            let patch =
                json!({ "webhooks": [{ "name": "policies.nearside.io", "failurePolicy": value }] });
            run(&format!(
                "kubectl patch validatingwebhookconfiguration nearside --field-manager helm -p {patch}"
            ));
        };
        set_policy("Ignore");
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
        eventually("admission", || self.try_apply("", &list).is_ok());
        set_policy("Fail");
    }

    pub fn restart_sidecar(&self, pod: &str) {
        self.kubectl(&format!("exec {pod} -c nearside -- /nearside drain"));
        let debug = format!(
            "kubectl -n {} debug {pod} --target nearside --profile sysadmin --image {} --custom /dev/stdin -- /busybox kill 1",
            self.name,
            image("NEARSIDE_PEER_IMAGE")
        );
        try_run(&debug, r#"{"securityContext":{"runAsUser":0,"privileged":false}}"#).unwrap();
        eventually("restart", || {
            self.read(&format!("pod {pod}"))["status"]["initContainerStatuses"][1]["restartCount"]
                == 1
        });
    }

    /// Until every workload has rolled out and every pod is ready.
    pub fn await_pods(&self) {
        for workload in self
            .kubectl("get deployments,statefulsets,daemonsets -o name")
            .lines()
            .filter(|line| line.contains('/'))
        {
            self.kubectl(&format!("rollout status {workload} --timeout 180s"));
        }
        eventually("ready pods", || {
            let is_settled =
                |pod: &Value| is_ready(pod) || pod["metadata"]["deletionTimestamp"].is_string();
            self.read("pods")["items"].as_array().unwrap().iter().all(is_settled)
        });
    }

    /// Runs the peer in a pod.
    pub fn peer(&self, pod: &str, arguments: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("exec {pod} -c app -- /peer {arguments}")))
            .unwrap()
    }

    pub fn get(&self, pod: &str, url: &str) -> Value {
        self.peer(pod, &format!("get {url}"))
    }

    /// kube-proxy may not have heard of a new Service yet.
    pub fn await_status(&self, pod: &str, url: &str, status: u16) -> Duration {
        let got = || self.try_kubectl(&format!("exec {pod} -c app -- /peer get {url}"));
        eventually(&format!("{status} from {url}"), || {
            got().is_ok_and(|said| said.contains(&format!("\"status\":{status}")))
        })
    }

    pub fn load(&self, pod: &str, url: &str) -> Load {
        self.await_status(pod, url, 200);
        self.background(pod, &format!("load {url}"))
    }

    /// Runs the peer in a pod, and returns once it has started.
    pub fn background(&self, pod: &str, arguments: &str) -> Load {
        let mut child =
            spawn(&format!("kubectl -n {} exec -i {pod} -c app -- /peer {arguments}", self.name));
        let mut started = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut started).unwrap();
        assert_eq!(started, "started\n");
        Load(child)
    }

    pub fn identity(&self) -> String {
        format!("spiffe://cluster.local/ns/{}/sa/default", self.name)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for arguments in [
                "get pods -o wide",
                "get events --field-selector type=Warning",
                "logs -l app --all-containers --prefix --ignore-errors --tail 8",
            ] {
                eprintln!("{}", self.try_kubectl(arguments).unwrap_or_else(|said| said));
            }
            eprintln!("{}", control_logs());
        }
        let _ = self.try_kubectl("delete deployments,statefulsets,daemonsets,replicasets,cronjobs,jobs --all --wait=false");
        let _ = self.try_kubectl("delete servicepolicies,workloadpolicies --all --wait=false");
        let _ = self.try_kubectl("delete pods --all --grace-period 1 --wait=false");
        let _ = try_run(&format!("kubectl delete namespace {} --wait=false", self.name), "");
        let _ = &self.turn;
    }
}

pub struct Load(Child);

impl Load {
    pub fn is_running(&mut self) -> bool {
        self.0.try_wait().unwrap().is_none()
    }

    fn report(mut self) -> Value {
        drop(self.0.stdin.take());
        let mut report = String::new();
        self.0.stdout.take().unwrap().read_to_string(&mut report).unwrap();
        self.0.wait().unwrap();
        serde_json::from_str(&report).unwrap()
    }

    pub fn assert_nothing_passed(self) {
        let report = self.report();
        assert!(report["passed"] == 0 && report["forbidden"].as_u64() > Some(20), "{report}");
        eprintln!("none of {} forbidden requests passed", report["sent"]);
    }

    pub fn assert_nothing_failed(self) {
        let report = self.report();
        assert_eq!(report["failures"], json!([]), "of {}", report["sent"]);
        assert!(report["sent"].as_u64() > Some(20));
        eprintln!("none of {} requests failed", report["sent"]);
    }
}

pub fn is_ready(pod: &Value) -> bool {
    let conditions = pod["status"]["conditions"].as_array();
    conditions.into_iter().flatten().any(|own| own["type"] == "Ready" && own["status"] == "True")
}

/// A pod template that runs the peer. `more` is laid over it, and its `app` over the container.
pub fn template(name: &str, more: &Value) -> Value {
    let mut app = json!({ "name": "app", "image": image("NEARSIDE_PEER_IMAGE") });
    let mut more = more.clone();
    overlay(&mut app, &more.as_object_mut().unwrap().remove("app").unwrap_or(json!({})));
    let mut own =
        json!({ "metadata": { "labels": { "app": name } }, "spec": { "containers": [app] } });
    overlay(&mut own, &more);
    own
}

pub fn object(version: &str, kind: &str, name: &str, rest: &Value) -> Value {
    let mut own = json!({ "apiVersion": version, "kind": kind, "metadata": { "name": name } });
    overlay(&mut own, rest);
    own
}

pub fn pod(name: &str, more: &Value) -> Value {
    object("v1", "Pod", name, &template(name, more))
}

/// Its pods are ready once the app answers.
pub fn workload(kind: &str, name: &str, more: &Value) -> Value {
    let mut own = json!({ "app": { "readinessProbe": { "httpGet": { "path": "/", "port": 8080 }, "periodSeconds": 1, "timeoutSeconds": 5 } } });
    overlay(&mut own, more);
    let spec =
        json!({ "selector": { "matchLabels": { "app": name } }, "template": template(name, &own) });
    object("apps/v1", kind, name, &json!({ "spec": spec }))
}

pub fn service(name: &str) -> Value {
    let port = |name, port, target| json!({ "name": name, "port": port, "targetPort": target });
    let ports = [port("web", 80, 8080), port("tls", 443, 8443), port("mysql", 3306, 3306)];
    object(
        "v1",
        "Service",
        name,
        &json!({ "spec": { "selector": { "app": name }, "ports": ports } }),
    )
}

pub fn policy(name: &str, spec: &Value) -> Value {
    object("nearside.io/v1", "ServicePolicy", name, &json!({ "spec": spec }))
}

pub fn workload_policy(name: &str, spec: &Value) -> Value {
    object("nearside.io/v1", "WorkloadPolicy", name, &json!({ "spec": spec }))
}

pub fn strict(name: &str) -> Value {
    policy(name, &json!({ "tls": { "mode": "strict" } }))
}

pub fn with(mut object: Value, more: &Value) -> Value {
    overlay(&mut object, more);
    object
}

fn overlay(under: &mut Value, over: &Value) {
    match (under.as_object_mut(), over.as_object()) {
        (Some(keys), Some(more)) => {
            for (key, value) in more {
                overlay(keys.entry(key).or_insert(Value::Null), value);
            }
        }
        _ => *under = over.clone(),
    }
}
