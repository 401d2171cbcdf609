//! Reads a container's id from `/proc/PID/cgroup`, which every user may read.

const ID_LENGTH: usize = 64;

/// The names that an engine or a runtime may have made from an id, innermost first on each line.
/// They are the id alone, or like `docker-ID.scope` or `slice:cri-containerd:ID`.
fn names(cgroups: &str) -> impl Iterator<Item = &str> {
    let paths = cgroups
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2));
    let names = paths.flat_map(|path| path.rsplit('/'));
    // podman's and CRI-O's monitors have a cgroup that is named for their container.
    let names = names.filter(|name| !name.contains("conmon"));
    names.map(|name| name.strip_suffix(".scope").unwrap_or(name))
}

/// The 64 hexadecimal digits by which Docker, podman and the CRI know the innermost container.
pub fn container_id(cgroups: &str) -> Option<&str> {
    let mut ends = names(cgroups).filter_map(|name| name.rsplit(['-', ':']).next());
    ends.find(|end| end.len() == ID_LENGTH && end.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Whether a cgroup is named for this container, whose id may have any form.
pub(crate) fn has_name(cgroups: &str, id: &str) -> bool {
    names(cgroups).any(|name| match name.strip_suffix(id) {
        Some(prefix) => !id.is_empty() && ["", "runc-", "crun-"].contains(&prefix),
        None => false,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn the_innermost_id_is_found_under_each_engine(id in "[0-9a-f]{64}", outer in "[0-9a-f]{64}") {
            for path in [
                format!("/docker/{id}"),
                format!("/system.slice/docker-{id}.scope/init.scope"),
                format!("/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{id}.scope/container"),
                format!("/kubepods.slice/kubepods-pod12_34.slice/cri-containerd-{id}.scope"),
                format!("/system.slice/containerd.service/kubepods-pod1.slice:cri-containerd:{id}"),
                format!("/../../kubepods/besteffort/pod12-34/{id}"),
                format!("/docker/{outer}/kubepods/pod1/{id}"),
            ] {
                let text = format!("3:cpuset:/\n0::{path}\n");
                prop_assert_eq!(container_id(&text), Some(&*id));
            }
            let monitor = format!("0::/machine.slice/libpod-conmon-{id}.scope\n");
            prop_assert_eq!(container_id(&monitor), None);
        }
    }
}
