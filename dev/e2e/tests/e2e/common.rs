//! What the tests of the shim, discovery and CDI share.

use gpukit_e2e::*;

pub(crate) const CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
pub(crate) const DRIVER_READY: &str = "/run/nvidia/validations/driver-ready";

pub(crate) fn info() -> Value {
    run("gpukit", &["info", "--json"]).json()
}

/// The minors of the GPUs with these indices, as [`Report::gpu_minors`] gives them.
pub(crate) fn minors(node: &Node, indices: impl IntoIterator<Item = usize>) -> Vec<u32> {
    let mut minors: Vec<_> = indices
        .into_iter()
        .map(|index| node.gpus[index].minor)
        .collect();
    minors.sort_unstable();
    minors
}

pub(crate) fn asking(devices: &str) -> Bundle {
    Bundle::new(&Image::debian()).gpus(devices)
}

/// The minors of the MIG capabilities that the container can open.
pub(crate) fn capability_minors(report: &Report) -> Vec<u32> {
    let open = report.nodes.keys().filter(|path| report.opens(path));
    let minor = |path: &String| {
        path.strip_prefix("/dev/nvidia-caps/nvidia-cap")?
            .parse()
            .ok()
    };
    let mut minors: Vec<_> = open.filter_map(minor).collect();
    minors.sort_unstable();
    minors
}

/// Asserts that the container has no trace of a GPU, and returns what the runtime said.
#[track_caller]
pub(crate) fn starts_without_gpu(bundle: &Bundle) -> String {
    let report = bundle.probe(&["libcuda.so.1"]);
    assert!(
        report.gpu_minors().is_empty() && report.nodes.is_empty(),
        "{report:#?}"
    );
    assert!(!report.loads("libcuda.so.1"));
    report.stderr
}

#[track_caller]
pub(crate) fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "expected {word:?} in:\n{text}");
    }
}

/// With no shim, and the hook that Docker adds for `--gpus`.
pub(crate) fn hooked(bundle: Bundle) -> Bundle {
    let hook = ["/usr/bin/nvidia-container-runtime-hook", "prestart"];
    bundle.runtime("runc").hook("prestart", &hook)
}

pub(crate) fn with_sys_admin(mut bundle: Bundle) -> Bundle {
    let bounding = &mut bundle.config["process"]["capabilities"]["bounding"];
    bounding
        .as_array_mut()
        .unwrap()
        .push(json!("CAP_SYS_ADMIN"));
    bundle
}

/// The first YAML example on a page of the manual.
pub(crate) fn first_yaml_in(page: &str) -> String {
    let text = read(repository().join("docs").join(page));
    let (_, rest) = text.split_once("```yaml\n").unwrap();
    rest.split_once("```").unwrap().0.to_owned()
}
