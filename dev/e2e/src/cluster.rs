//! A real one-node Kubernetes cluster inside the sandbox.

use std::path::PathBuf;
use std::process::Command;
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
                tail -n 25 /var/log/pods/*/*/*.log "$TESTBED_LOGS/kubelet.log" | cut -c-600"#);
            eprintln!("{}{}", state.stdout, state.stderr);
        }
    }
}
