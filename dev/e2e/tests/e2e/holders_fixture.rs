//! What the tests of `gpukit ps`, `free` and the containers' metrics share.

use gpukit_e2e::*;

pub(crate) const GENERATE: &str = "nvidia-ctk cdi generate --output /var/run/cdi/nvidia.yaml";
pub(crate) const SHIM: &str = "/usr/bin/nvidia-container-runtime";

pub(crate) fn ps() -> Value {
    run("gpukit", &["ps", "--json"]).json()
}

pub(crate) fn device<'a>(report: &'a Value, index: &str) -> &'a Value {
    let mut devices = report["gpus"].as_array().unwrap().iter();
    devices.find(|device| device["index"] == index).unwrap()
}

/// `INDEX=VALUE` for that field of each holder, in the order of the report.
pub(crate) fn holders(report: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let devices = report["gpus"].as_array().unwrap().iter();
    let all = devices.flat_map(|device| {
        let holders = device["holders"].as_array().unwrap().iter();
        holders.map(move |holder| format!("{}={}", text(&device["index"]), text(&holder[field])))
    });
    all.collect()
}

pub(crate) fn pid_of(container: &Container<'_>) -> u32 {
    container.state()["pid"]
        .as_u64()
        .unwrap()
        .try_into()
        .unwrap()
}

pub(crate) fn id_of(bundle: &Bundle) -> String {
    bundle.id().to_string_lossy().into_owned()
}

/// A process of the host that lives as long as the sandbox.
pub(crate) fn host_process() -> u32 {
    sh("sleep 3600 >/dev/null 2>&1 & echo $!")
        .ok()
        .parse()
        .unwrap()
}

/// The indices of the GPUs that the probe could open.
#[track_caller]
pub(crate) fn indices(node: &Node, report: &Report) -> Vec<usize> {
    let minors = report.gpu_minors();
    (0..node.gpus.len())
        .filter(|index| minors.contains(&node.gpus[*index].minor))
        .collect()
}

pub(crate) fn of_pod(bundle: Bundle, namespace: &str, pod: &str) -> Bundle {
    bundle
        .annotation("io.kubernetes.cri.sandbox-namespace", namespace)
        .annotation("io.kubernetes.cri.sandbox-name", pod)
        .annotation("io.kubernetes.cri.container-name", "main")
}

/// A user who may run rootless podman. The sandbox needs [`Part::Tools`].
pub(crate) struct User {
    name: &'static str,
    id: u32,
}

impl User {
    pub(crate) fn add(name: &'static str, number: u32) -> Self {
        let (id, first) = (4320 + number, 200_000 + 65536 * number);
        sh(&format!(
            "chmod 755 /var/lib/containers; useradd -u {id} -m -d /var/lib/containers/{name} {name}
             for file in /etc/subuid /etc/subgid; do sed -i /^{name}:/d $file; echo {name}:{first}:65536 >>$file; done
             install -d -o {name} -m 700 /run/user/{id}
             directory=$TESTBED_CACHE
             while [ $directory != / ]; do
                 [ $(stat -f -c %T $directory) != overlayfs ] || chmod o+x $directory
                 directory=$(dirname $directory)
             done"
        ))
        .ok();
        Self { name, id }
    }

    pub(crate) fn sh(&self, line: &str) -> Outcome {
        let Self { name, id } = self;
        sh(&format!(
            "cd /; HOME=/var/lib/containers/{name} USER={name} XDG_RUNTIME_DIR=/run/user/{id} \
             setpriv --reuid {name} --regid {name} --init-groups {line}"
        ))
    }
}
