//! The NRI plugin under real containerd, with the test in the kubelet's place on the CRI.

use gpukit_e2e::*;
use prost::Message;

use crate::common::{assert_has, minors};
use crate::plugin_kubelet::{Daemon, Fields, call, readiness_is};

const NO_GPU: [u32; 0] = [];

/// An id, or else what a command printed.
#[derive(Message)]
struct Answer {
    #[prost(string, tag = "1")]
    text: String,
}

fn cri(method: &str, request: &Fields) -> Result<String, String> {
    let method = format!("/runtime.v1.RuntimeService/{method}");
    call("/run/containerd/containerd.sock", &method, request.clone())
        .map(|answer: Answer| answer.text)
}

struct Pod {
    id: String,
    config: Fields,
    image: String,
}

impl Pod {
    /// Each annotation's key is what follows `nvidia.cdi.k8s.io`.
    fn start(image: &str, namespace: &str, annotations: &[(&str, &str)]) -> Self {
        let new = Fields::default;
        let name = scratch("pod").file_name().unwrap().display().to_string();
        let on_host_network = new().inner(2, &new().inner(1, &new().number(1, 2)));
        let mut config = new()
            .inner(1, &new().text(1, &name).text(2, &name).text(3, namespace))
            .inner(8, &on_host_network);
        for (key, value) in annotations {
            config = config.inner(
                7,
                &new()
                    .text(1, &format!("nvidia.cdi.k8s.io{key}"))
                    .text(2, value),
            );
        }
        let mut id = Err(String::new());
        // containerd answers its own client before its CRI is ready.
        eventually("the pod", || {
            id = cri("RunPodSandbox", &new().inner(1, &config))
                .inspect_err(|error| eprintln!("{error}"));
            id.is_ok()
        });
        Self {
            id: id.unwrap(),
            config,
            image: image.to_owned(),
        }
    }

    fn probe(&self, name: &str) -> Result<Report, String> {
        let new = Fields::default;
        let config = new()
            .inner(1, &new().text(1, name))
            .inner(2, &new().text(1, &self.image))
            .text(3, "sleep")
            .text(3, "900")
            .inner(15, &new().inner(2, &new()));
        let id = cri(
            "CreateContainer",
            &new()
                .text(1, &self.id)
                .inner(2, &config)
                .inner(3, &self.config),
        )?;
        cri("StartContainer", &new().text(1, &id))?;
        let stdout = cri(
            "ExecSync",
            &new().text(1, &id).text(2, PROBE).text(2, "libcuda.so.1"),
        )?;
        Ok(Outcome {
            command: PROBE.into(),
            code: Some(0),
            stdout,
            stderr: String::new(),
        }
        .report())
    }

    #[track_caller]
    fn gpus(&self, container: &str) -> Vec<u32> {
        self.probe(container).unwrap().gpu_minors()
    }
}

#[test]
fn annotations_give_devices_within_the_namespace_rules() {
    sandboxed(Sandbox::plain().suite(Part::Forky), || {
        let node = Node::default().install();
        sh("nvidia-ctk cdi generate --mode management --vendor management.nvidia.com --output /run/cdi/management.nvidia.com-gpu.yaml").ok();
        sh("gpukit set nri-plugin.enabled=true nri-plugin.management-namespaces=operator").ok();
        let agent = Daemon::start("gpukit agent");
        readiness_is(false, "nri.sock");
        let image = Engine::Containerd.start().load(&Image::debian(), &[]);
        readiness_is(true, "the NRI plugin is serving");

        let annotations = [
            ("/container.two", "nvidia.com/gpu=1,nvidia.com/gpu=6"),
            ("/pod", "nvidia.com/gpu=0"),
        ];
        let pod = Pod::start(&image, "default", &annotations);
        assert_eq!(pod.gpus("by-default"), NO_GPU);
        agent.says("its namespace may not ask for devices by annotation");
        sh("gpukit set 'nri-plugin.allowed-namespaces=*'").ok();
        let mut names = 0..;
        eventually("every namespace", || {
            !pod.gpus(&format!("try{}", names.next().unwrap()))
                .is_empty()
        });
        let report = pod.probe("two").unwrap();
        assert_eq!(report.gpu_minors(), minors(&node, [1, 6]));
        assert!(report.loads("libcuda.so.1"));
        let management = [("", "management.nvidia.com/gpu=all")];
        assert_eq!(
            Pod::start(&image, "default", &management).gpus("main"),
            NO_GPU
        );
        let operator = Pod::start(&image, "operator", &management);
        assert_eq!(operator.gpus("main").len(), 8);

        Engine::Containerd.start();
        agent.says("the engine has hung up");
        readiness_is(true, "the NRI plugin is serving");
        assert_eq!(pod.gpus("after-restart"), minors(&node, [0]));

        sh("gpukit set nri-plugin.allowed-namespaces=lab").ok();
        eventually("the confinement", || {
            pod.gpus(&format!("try{}", names.next().unwrap()))
                .is_empty()
        });
        let lab = Pod::start(&image, "lab", &annotations);
        assert_eq!(lab.gpus("main"), minors(&node, [0]));

        let ordinary = Pod::start(&image, "default", &[]);
        agent.signal("STOP");
        assert_eq!(ordinary.gpus("while-frozen"), NO_GPU);
        agent.signal("CONT");
        eventually("a new connection", || {
            !lab.gpus(&format!("try{}", names.next().unwrap()))
                .is_empty()
        });
        drop(agent);
        assert_eq!(ordinary.gpus("after-death"), NO_GPU);

        let config = read("/etc/containerd/config.toml");
        let installer = "ENABLE_NRI_PLUGIN=true CDI_ENABLED=true RUNTIME=containerd NVIDIA_DRIVER_ROOT=/ nvidia-toolkit";
        sh(installer).fails(&["--nri-namespace"]);
        sh(&format!(
            "{installer} --nri-namespace=a --nri-plugin-index=100"
        ))
        .fails(&["0 to 99"]);
        let gpu = minors(&node, [0]);
        for (allowed, in_lab, in_default) in [
            ("", &NO_GPU[..], &NO_GPU[..]),
            ("lab", &gpu, &NO_GPU),
            ("*", &gpu, &gpu),
        ] {
            let daemon = Daemon::start(&format!(
                "NRI_NAMESPACE=operator NRI_ALLOWED_NAMESPACES='{allowed}' {installer}"
            ));
            eventually("the installer", || {
                sh("nvidia-toolkit --check-ready").succeeded()
            });
            let name = format!("try{}", names.next().unwrap());
            assert_eq!(operator.gpus(&name).len(), 8);
            assert_eq!(lab.gpus(&name), in_lab, "{allowed}");
            assert_eq!(pod.gpus(&name), in_default, "{allowed}");
            daemon.stop();
        }
        assert_eq!(read("/etc/containerd/config.toml"), config);
    });
}

#[test]
fn an_engine_that_would_drop_the_devices_fails_only_annotated_containers() {
    sandboxed(Sandbox::plain().suite(Part::Trixie), || {
        let _node = Node::default().install();
        let nri_on = r#"printf '[plugins."io.containerd.nri.v1.nri"]\ndisable = false\n' >>/etc/containerd/config.toml"#;
        let image = Engine::Containerd
            .start_after(nri_on)
            .load(&Image::debian(), &[]);
        let _agent = Daemon::start("gpukit agent --nri --nri-allowed-namespaces default");
        readiness_is(false, "upgrade to containerd 1.7.30");
        let pod = Pod::start(&image, "default", &[("/container.gpu", "nvidia.com/gpu=0")]);
        assert_eq!(pod.gpus("ordinary"), NO_GPU);
        assert_has(
            &pod.probe("gpu").unwrap_err(),
            &["ignores the CDI devices", "To fix"],
        );
    });
}
