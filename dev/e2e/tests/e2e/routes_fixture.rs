//! A node with every engine, and a real GPU container through each of their routes.

use gpukit_e2e::*;

use crate::install_fixture::unpack_releases;

const CUDA: &str = "libcuda.so.1";
pub(crate) const NODE_SPEC: &str = "/var/run/cdi/nvidia.yaml";

/// Each asks for GPU 1. The CDI routes come first, since the others repair some faults in passing.
const ROUTES: [(Engine, &str); 5] = [
    (Engine::Podman, "--device nvidia.com/gpu=1"),
    (Engine::Docker, "--device nvidia.com/gpu=1"),
    (Engine::Docker, "--gpus device=1"),
    (
        Engine::Docker,
        "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1",
    ),
    (Engine::Containerd, "--gpus 1"),
];

pub(crate) fn with_every_engine() -> Sandbox {
    Sandbox::plain().suite(Part::Forky).podman().systemd()
}

/// The file that a driver's package rewrites, and that the refresh service watches.
pub(crate) fn modules_dep() -> String {
    format!("/lib/modules/{}/modules.dep", sh("uname -r").ok())
}

/// The same image in each engine, by the engine's name for it.
pub(crate) struct Engines([(Engine, String); 3]);

impl Engines {
    /// Leaves the product only in /srv/old and /srv/new.
    pub(crate) fn start() -> Self {
        unpack_releases();
        write(modules_dep(), "");
        write_program("/usr/local/bin/sudo", "#!/bin/sh\nexec \"$@\"\n");
        let image = Image::debian();
        let engines = [Engine::Containerd, Engine::Docker, Engine::Podman];
        Self(engines.map(|engine| (engine, engine.start().load(&image, &[]))))
    }

    pub(crate) fn image(&self, wanted: Engine) -> &str {
        &self
            .0
            .iter()
            .find(|(engine, _)| *engine == wanted)
            .unwrap()
            .1
    }

    /// The routes by which a container does not get GPU 1 with the node's driver, each with why.
    pub(crate) fn broken_routes(&self, node: &Node) -> Vec<String> {
        let broken = ROUTES.iter().filter_map(|&(engine, flags)| {
            let words = Vec::from_iter(flags.split(' '));
            let outcome = engine.run(&words, self.image(engine), &[PROBE, CUDA]);
            let works = outcome.succeeded() && has_gpu_1(&outcome.report(), node);
            (!works).then(|| format!("{engine:?} {flags}: {}", outcome.stderr))
        });
        broken.collect()
    }

    #[track_caller]
    pub(crate) fn assert_every_route_works(&self, node: &Node) {
        assert_eq!(self.broken_routes(node), [""; 0]);
    }
}

pub(crate) fn has_gpu_1(report: &Report, node: &Node) -> bool {
    let wanted = format!("libcuda.so.{}", node.module_version);
    report.opens(&format!("/dev/nvidia{}", node.gpus[1].minor))
        && report.opens("/dev/nvidia-uvm")
        && report.gpu_minors().len() == 1
        && report.loads(CUDA)
        && report.library(CUDA).identity == wanted
}

/// Waits until the refresh service has nothing left to do.
pub(crate) fn settle() {
    eventually("systemd has no job", || {
        sh("systemctl list-jobs --no-legend").ok().is_empty()
    });
}
