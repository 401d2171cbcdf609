//! A store of settings that is damaged, or that a newer release has written.

use gpukit_e2e::*;

use crate::plugin_kubelet::{Daemon, GPU, Kubelet, readiness_is};
use crate::settings::{P, R, STORE, gpukit, said};

#[test]
fn what_cannot_be_applied_fails_the_checks_and_the_known_keys_still_serve() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let doctor_fails = || {
            let doctor = gpukit("doctor");
            !doctor.succeeded() && doctor.stdout.contains(STORE)
        };
        said(&format!("set {P}.enabled=true"));
        let mut store = run("cat", &[STORE]).json();
        write(STORE, "{");
        let (kubelet, _agent) = (Kubelet::start(), Daemon::start("gpukit agent"));
        readiness_is(false, "settings.json is damaged");
        assert!(doctor_fails());

        store["settings"]["later.key"] = json!({"a": [1]});
        write(STORE, store.to_string());
        kubelet.sees(&[(GPU, 8, 8)]);
        readiness_is(false, "later.key");
        assert!(doctor_fails());
        assert!(said(&format!("set {R}.log-level=debug")).contains("later.key"));
        assert_eq!(
            run("cat", &[STORE]).json()["settings"]["later.key"],
            json!({"a": [1]})
        );

        said("unset later.key");
        readiness_is(true, "8 of 8");
    });
}
