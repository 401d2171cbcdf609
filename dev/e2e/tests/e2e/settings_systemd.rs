//! Settings under a real systemd, with a script in the place of NVIDIA's device plugin.

use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;

use crate::settings::{DROP_IN, JOURNAL, P, R, UNIT, YAML, files, gpukit, said};
use crate::settings_api::SOCKET;

/// It dies of one setting, as the real one does of a config that it cannot serve.
const PLUGIN: &str = r#"#!/bin/sh
if grep -qs cdi-cri /etc/nvidia-k8s-device-plugin/settings.yaml; then exit 1; fi
echo "$*" >/run/plugin-$$
exec sleep infinity
"#;

fn systemctl(words: &str) -> String {
    run("systemctl", &words.split(' ').collect::<Vec<_>>()).ok()
}

/// The process id of the plugin, and its arguments.
fn plugin() -> (String, String) {
    let mut found = Default::default();
    eventually("the plugin runs", || {
        let pid = systemctl(&format!("show --value -p MainPID {UNIT}"));
        let arguments = std::fs::read_to_string(format!("/run/plugin-{pid}")).unwrap_or_default();
        found = (pid, arguments.trim().to_owned());
        !arguments.is_empty()
    });
    found
}

#[test]
fn the_plugins_unit_follows_and_a_failed_restart_rolls_back() {
    sandboxed(Sandbox::plain().systemd(), || {
        write_program("/usr/bin/nvidia-device-plugin", PLUGIN);
        write(
            format!("/etc/systemd/system/{UNIT}"),
            "[Service]\nExecStart=/usr/bin/nvidia-device-plugin --device-id-strategy index\n\
             Restart=always\nRestartSec=100ms\n",
        );
        write(
            "/etc/systemd/system/gpukit-agent.service",
            include_str!("../../../../packaging/systemd/gpukit-agent.service"),
        );
        systemctl("daemon-reload");
        systemctl(&format!("start {UNIT}"));
        let base = plugin();
        said(&format!("set {R}.log-level=debug"));
        assert_eq!(plugin(), base);
        assert!(!Path::new(DROP_IN).exists());

        let before = files();
        let fatal = format!("set {P}.device-list-strategy=cdi-cri {R}.mode=cdi");
        gpukit(&fatal).fails(&["rolled back", "did not stay up", "journalctl"]);
        assert_eq!((files(), plugin().1), (before, base.1.clone()));

        let told = said(&format!("set {P}.device-id-strategy=uuid"));
        assert!(
            told.contains(&format!("Restarted {UNIT}")) && !told.contains("warning"),
            "{told}"
        );
        let configured = plugin();
        assert_eq!(configured.1, format!("--config-file={YAML}"));
        said(&format!(
            "set {P}.device-id-strategy=uuid {P}.pass-device-specs=true {R}.mode=auto"
        ));
        assert_eq!(plugin(), configured);

        // A writer dies while the plugin is crashing. The agent's start brings the plugin back.
        let before = files();
        write_program(
            "/srv/killer/systemctl",
            "#!/bin/sh\n[ $1 != restart ] || { /bin/systemctl \"$@\"; kill -9 $PPID; }\nexec /bin/systemctl \"$@\"\n",
        );
        let mut killed = Command::new("/usr/bin/gpukit");
        assert_eq!(
            Outcome::of(killed.args(fatal.split(' ')).env("PATH", "/srv/killer")).code,
            None
        );
        assert!(read(YAML).contains("cdi-cri"));
        systemctl("start gpukit-agent");
        assert!(Path::new(SOCKET).exists(), "ready means listening");
        eventually("the torn change is undone", || !Path::new(JOURNAL).exists());
        assert_eq!((files(), plugin().1), (before.clone(), configured.1));

        gpukit(&format!("-s {SOCKET} {fatal}")).fails(&["Status 500", "rolled back"]);
        assert_eq!(files(), before);
        systemctl("stop gpukit-agent");
        assert_eq!(systemctl("show --value -p Result gpukit-agent"), "success");

        said(&format!("set {P}.enabled=false"));
        assert_eq!(systemctl(&format!("show --value -p MainPID {UNIT}")), "0");
        said(&format!("unset {P}"));
        assert_eq!(plugin().1, base.1);
        assert_eq!(
            systemctl(&format!("show --value -p DropInPaths {UNIT}")),
            ""
        );

        systemctl(&format!("stop {UNIT}"));
        write(
            Path::new(DROP_IN).with_file_name("override.conf"),
            "[Service]\nExecStart=\nExecStart=/bin/true\n",
        );
        let told = said(&fatal);
        assert!(
            told.contains("Not restarted") && told.contains("another drop-in"),
            "{told}"
        );
        assert_eq!(
            systemctl(&format!("show --value -p ActiveState {UNIT}")),
            "inactive"
        );
    });
}
