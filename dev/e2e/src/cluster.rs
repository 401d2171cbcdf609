//! A real one-node Kubernetes cluster inside the sandbox.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use gpukit_sim::must;
use serde_json::{Value, json};

use crate::testbed::script;
use crate::{
    Engine, Image, Outcome, PROBE, PRODUCT_IMAGE, Part, Report, build_product, product_image,
    repository, scratch, sh, write,
};

const KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
/// More than the kubelet's first few back-offs together.
const PATIENCE: Duration = Duration::from_secs(180);
/// Each question starts kubectl, which is not cheap.
const POLL: Duration = Duration::from_millis(300);
/// Two cores can start and end about one pod a second.
const CHURN_PAUSE: Duration = Duration::from_millis(800);

/// It needs [`Sandbox::kubernetes`](crate::Sandbox::kubernetes). If the test fails, this prints the
/// pods, the events and the logs.
pub struct Cluster {
    workload_image: String,
}

pub fn chart_directory() -> PathBuf {
    repository().join("packaging/helm/gpukit")
}

/// Runs helm with these values. Only some of its commands need a cluster.
pub fn helm(arguments: &[&str], values: &Value) -> Outcome {
    let mut command = Command::new(Part::Kubernetes.directory().join("bin/helm"));
    command
        .args(arguments)
        .arg(chart_directory())
        .args(["--values", "-"]);
    Outcome::with_input(command.env("KUBECONFIG", KUBECONFIG), &values.to_string())
}

/// Installs or upgrades the chart.
#[track_caller]
pub fn deploy(values: Value) {
    let release = ["--namespace=kube-system", "gpukit"];
    helm(
        &[&["upgrade", "--install", "--reset-values"], &release[..]].concat(),
        &values,
    )
    .ok();
}

/// What became of the pods of [`Cluster::churn`].
#[derive(Debug)]
pub struct Churn {
    pub succeeded: usize,
    /// The reason of each pod that failed.
    pub lost: Vec<String>,
}

impl Cluster {
    /// Install the simulated node first. `setup` is shell code that may edit containerd's config.
    /// The product's image is loaded, and the node is labelled as one with GPUs.
    #[track_caller]
    pub fn start(setup: &str) -> Self {
        Part::Kubernetes.directory();
        let archive = scratch("product").join("image.tar");
        thread::scope(|scope| {
            scope.spawn(|| {
                write(
                    &archive,
                    must(&archive, product_image(build_product(), PRODUCT_IMAGE)),
                )
            });
            let mut command = Command::new(script("with-kubernetes"));
            command.args([
                "kubectl",
                "label",
                "node",
                "testbed",
                "nvidia.com/gpu.present=true",
            ]);
            Outcome::of(command.env("TESTBED_SETUP", setup)).ok();
        });
        let engine = Engine::Containerd;
        engine
            .call(&["images", "import", &archive.to_string_lossy()])
            .ok();
        Self {
            workload_image: engine.load(&Image::debian(), &["NVIDIA_VISIBLE_DEVICES=all"]),
        }
    }

    /// Runs a shell script that may call kubectl and helm.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        sh(&format!(
            "export KUBECONFIG={KUBECONFIG} KUBECACHEDIR=/run/kubectl\n{script}"
        ))
    }

    #[track_caller]
    pub fn apply(&self, objects: &[Value]) {
        let file = scratch("objects").join("list.json");
        write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
        );
        self.sh(&format!(
            "kubectl apply --validate=false -f {}",
            file.display()
        ))
        .ok();
    }

    /// Waits until the script succeeds, and returns its output.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let outcome = self.sh(script);
            if outcome.succeeded() || Instant::now() > deadline {
                return outcome.ok();
            }
            thread::sleep(POLL);
        }
    }

    /// Waits until the scheduler sees these amounts of resources, named without `nvidia.com/`.
    #[track_caller]
    pub fn offers(&self, amounts: &[(&str, u32)]) {
        let checks = amounts
            .iter()
            .map(|(name, amount)| format!(r#" | grep '"nvidia.com/{name}":"{amount}"'"#));
        let checks: String = checks.collect();
        self.until(&format!(
            "now=$(kubectl get node testbed -o jsonpath='{{.status.allocatable}}'); echo \"$now\"; echo \"$now\"{checks}"
        ));
    }

    /// A pod that sleeps, and asks for these amounts of resources, named without `nvidia.com/`.
    /// Like CUDA's images, its image has `NVIDIA_VISIBLE_DEVICES=all`.
    pub fn pod(&self, name: &str, amounts: &[(&str, u32)]) -> Value {
        let limits = amounts
            .iter()
            .map(|(name, amount)| (format!("nvidia.com/{name}"), *amount));
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "automountServiceAccountToken": false,
                "containers": [{
                    "name": "main",
                    "image": self.workload_image,
                    "command": ["sh", "-c", "trap exit TERM; sleep 1d & wait"],
                    "resources": {"limits": Value::from_iter(limits)},
                }],
            },
        })
    }

    /// A pod that sleeps with these claims. A name that ends in `*` is that of a template.
    pub fn claimant(&self, name: &str, claims: &[&str]) -> Value {
        let mut pod = self.pod(name, &[]);
        let source = |(number, claim): (usize, &&str)| match claim.strip_suffix('*') {
            Some(template) => {
                json!({"name": format!("c{number}"), "resourceClaimTemplateName": template})
            }
            None => json!({"name": format!("c{number}"), "resourceClaimName": claim}),
        };
        pod["spec"]["resourceClaims"] = claims.iter().enumerate().map(source).collect();
        pod["spec"]["containers"][0]["resources"]["claims"] = (0..claims.len())
            .map(|number| json!({"name": format!("c{number}")}))
            .collect();
        pod
    }

    /// Starts the pods together, and returns what each can open and load.
    #[track_caller]
    pub fn run<const N: usize>(&self, pods: [Value; N]) -> [Report; N] {
        self.apply(&pods);
        pods.map(|pod| {
            let field = |key: &str| pod["metadata"][key].as_str().unwrap_or("default");
            self.probe(&format!(
                "{} --namespace {}",
                field("name"),
                field("namespace")
            ))
        })
    }

    /// Waits until the pod runs, and runs the probe in it, with `libcuda.so.1` to load.
    #[track_caller]
    pub fn probe(&self, pod: &str) -> Report {
        let stdout = self.until(&format!("kubectl exec {pod} -- {PROBE} libcuda.so.1"));
        let (command, stderr) = (format!("the probe in {pod}"), String::new());
        Outcome {
            command,
            code: Some(0),
            stdout,
            stderr,
        }
        .report()
    }

    #[track_caller]
    pub fn node(&self) -> Value {
        self.sh("kubectl get node testbed -o json").json()
    }

    /// Waits until the chart's one agent is the newest, and ready.
    #[track_caller]
    pub fn rolled_out(&self) {
        self.sh("kubectl rollout status -n kube-system daemonset/gpukit --timeout=180s")
            .ok();
        self.until("[ $(kubectl get pods -n kube-system -l app.kubernetes.io/instance=gpukit -o name | wc -l) = 1 ]");
    }

    /// Each request that the chart's agents have made, as the API server's audit log has it.
    pub fn agent_requests(&self) -> Vec<Value> {
        let log = self.sh(r#"cat "$TESTBED_LOGS/audit.log""#).ok();
        let entries = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let agent = "system:serviceaccount:kube-system:gpukit";
        (entries.filter(|it| it["user"]["username"] == agent && it["stage"] == "RequestReceived"))
            .collect()
    }

    /// Creates one short pod like `model` after another for as long as `work` takes.
    pub fn churn(&self, model: &Value, work: impl FnOnce()) -> Churn {
        let is_done = AtomicBool::new(false);
        let create = || {
            for number in (0..).take_while(|_| !is_done.load(Relaxed)) {
                let mut pod = model.clone();
                pod["metadata"] =
                    json!({"name": format!("churn-{number}"), "labels": {"churn": "true"}});
                pod["spec"]["restartPolicy"] = json!("Never");
                pod["spec"]["containers"][0]["command"] =
                    json!(["sh", "-c", "test -c /dev/nvidiactl"]);
                self.apply(&[pod]);
                thread::sleep(CHURN_PAUSE);
            }
        };
        thread::scope(|scope| {
            scope.spawn(create);
            let result = catch_unwind(AssertUnwindSafe(work));
            is_done.store(true, Relaxed);
            result.unwrap_or_else(|panic| resume_unwind(panic));
        });
        let list = r#"kubectl get pods -l churn -o jsonpath='{range .items[*]}{.status.phase} {.status.reason}{"\n"}{end}'"#;
        self.until(&format!("! {list} | grep -E 'Pending|Running'"));
        let pods = self.sh(list).ok();
        self.sh("kubectl delete --raw '/api/v1/namespaces/default/pods?labelSelector=churn'")
            .ok();
        let (succeeded, lost): (Vec<_>, _) =
            (pods.lines().map(String::from)).partition(|line| line.starts_with("Succeeded"));
        Churn {
            succeeded: succeeded.len(),
            lost,
        }
    }

    /// Ends the kubelet, the engine and every container, and empties what a reboot would of the
    /// product's. `early` runs before the kubelet is back. The control plane stays up.
    #[track_caller]
    pub fn reboot(&self, early: &str) {
        self.sh(&format!(
            "systemctl stop kubelet
            for task in $(ctr task ls -q); do ctr task kill -s KILL $task || :; done
            while ctr task ls | grep -q RUNNING; do sleep 0.1; done
            rm -rf /run/cdi/* /run/gpukit
            {early}
            systemctl restart containerd kubelet"
        ))
        .ok();
    }

    /// Deletes pods of the default namespace, and waits until they are gone.
    #[track_caller]
    pub fn delete(&self, pods: &str) {
        self.sh(&format!(
            "kubectl delete pod {pods} --timeout={}s",
            PATIENCE.as_secs()
        ))
        .ok();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            let state = self.sh(r#"set +e
                kubectl get pods -A
                kubectl get events -A --field-selector type=Warning | tail -n 20
                tail -n 25 /var/log/pods/*/*/*.log "$TESTBED_LOGS/agent.log" "$TESTBED_LOGS/kubelet.log" | cut -c-600"#);
            eprintln!("{}{}", state.stdout, state.stderr);
        }
    }
}
