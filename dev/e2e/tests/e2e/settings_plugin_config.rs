//! Settings keep what the administrator's plugin already had, and refuse what it could not serve.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::plugin_kubelet::Daemon;
use crate::settings::{CONFIG, DROP_IN, P, R, STORE, UNIT, YAML, gpukit, said};
use crate::settings_api::SOCKET;

#[test]
fn what_no_setting_decides_stays_in_the_plugins_config() {
    sandboxed(Sandbox::plain(), || {
        let original = "version: v1\nflags: {migStrategy: single, plugin: {deviceListStrategy: envvar}}\n\
                        sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 5}]}}\n";
        let kept = [
            "migStrategy: single",
            "deviceListStrategy: envvar",
            "replicas: 5",
        ];
        write(YAML, original);
        said(&format!(
            "set {P}.device-id-strategy=uuid {P}.device-list-strategy=envvar"
        ));
        assert_has(&read(YAML), &kept);
        assert!(!read(YAML).contains("rename") && !read(CONFIG).contains("unprivileged"));
        let strict = format!("{R}.visible-devices-envvar-when-unprivileged");
        assert!(said(&format!("set {strict}=false")).contains(&format!("gpukit unset {strict}")));

        write(YAML, read(YAML) + "imex: {required: true}\n");
        said(&format!("set {P}.time-slicing.replicas=3"));
        assert_has(&read(YAML), &["replicas: 3", "required: true", kept[0]]);
        said(&format!("set {P}.device-sharing-strategy=none"));
        assert!(!read(YAML).contains("replicas"));

        write(YAML, "");
        said(&format!(
            "unset {P}.device-sharing-strategy {P}.time-slicing"
        ));
        assert_has(&read(YAML), &kept);
        said("unset settings");
        assert_eq!(read(YAML), original);

        write(YAML, "flags: [");
        gpukit(&format!("set {P}.enabled=true")).fails(&[YAML, "line 1"]);
    });
}

#[test]
fn the_plugins_unit_keeps_its_program() {
    sandboxed(Sandbox::plain(), || {
        let starts = |command: &str| {
            said(&format!("set {P}.enabled=true"));
            assert_has(
                &read(DROP_IN),
                &[&format!("\nExecStart={command} --config-file=")],
            );
        };
        let command = "/usr/bin/env A=b \"/opt/my plugin\" --mig-strategy single";
        let written = command.replace(" \"", " \\\n  \"");
        write(
            format!("/etc/systemd/system/{UNIT}"),
            format!("[Service]\nExecStart={written}\n"),
        );
        starts(command);
        let earlier = Path::new(DROP_IN).with_file_name("10-site.conf");
        write(earlier, "[Service]\nExecStart=\nExecStart=/opt/other\n");
        starts("/opt/other");
    });
}

#[test]
fn the_config_file_that_the_plugins_unit_names_is_carried_over() {
    for rest in [
        "--config-file=\"/etc/my plugin.yaml\"",
        "-config-file '/etc/my plugin.yaml'",
        "--config-file=${CFG}\nEnvironment=A=b \"CFG=/etc/my plugin.yaml\"",
        "\nEnvironment='CONFIG_FILE=/etc/my plugin.yaml'",
    ] {
        sandboxed(Sandbox::plain(), || {
            let unit =
                format!("[Service]\nExecStart=/opt/plugin --device-list-strategy cdi-cri {rest}\n");
            write(format!("/etc/systemd/system/{UNIT}"), unit);
            let set = format!("set {P}.device-id-strategy=uuid");
            gpukit(&set).fails(&["/etc/my plugin.yaml", "missing"]);
            write(
                "/etc/my plugin.yaml",
                "version: v1\nflags: {migStrategy: mixed}\n",
            );
            said(&set);
            assert_has(
                &read(YAML),
                &[
                    "migStrategy: mixed",
                    "deviceIDStrategy: uuid",
                    "deviceListStrategy: cdi-cri",
                ],
            );
        });
    }
}

#[test]
fn more_replicas_than_the_kubelet_takes_are_refused_on_every_route() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let agent = Daemon::start("gpukit agent");
        agent.says("the API is serving");
        let pair = format!("{P}.time-slicing.replicas");
        write("/srv/many.toml", format!("{pair} = 100000\n"));
        for command in [
            format!("set {pair}=6251"),
            format!("set -s {SOCKET} {pair}=6251"),
            "apply /srv/many.toml".to_owned(),
        ] {
            gpukit(&command).fails(&["at most 6250"]);
        }
        assert!(!Path::new(STORE).exists());
        said(&format!("set {pair}=6250"));
    });
}
