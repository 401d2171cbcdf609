//! One config is in force, and no install, upgrade or rollback widens its rules.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::{CONFIG, assert_has};
use crate::config_loss::*;
use crate::install_fixture::{self, DAEMON_JSON, TOOLKIT, call, toml, unpack_releases};
use crate::settings::STORE;

const OPERATOR: &str = "nvidia-ctk-installer -n --no-runtime-config --driver-root=/";
const INSTALL: &str = "gpukit install --no-runtime-config";
const POLICY: &str = "nvidia-container-runtime.on-gpu-failure";

fn node() {
    Node::default().install();
    unpack_releases();
    fake_runtimes();
}

fn start(devices: &str) -> Option<(String, bool)> {
    create(&format!("{TOOLKIT}/nvidia-container-runtime"), devices)
}

fn copy() -> String {
    format!("{TOOLKIT}/{}", install_fixture::CONFIG)
}

fn config_named_by_status() -> Value {
    call("new", "gpukit status --json").json()["toolkits"][0]["config"].clone()
}

/// Leaves what `gpukit install --on-gpu-failure=start-without-gpu` of the first release left.
fn install_as_the_first_release() {
    call(
        "old",
        &format!("{INSTALL} --on-gpu-failure=start-without-gpu"),
    )
    .ok();
    let text = format!(
        "# Installed by gpukit, which undoes edits to this file. Use `gpukit set`, or edit\n\
         # {CONFIG} and run `gpukit install`.\n\
         {SANDBOXED}[gpukit]\non-gpu-failure = \"start-without-gpu\"\n"
    );
    let path = format!("{TOOLKIT}/.manifest.json");
    let mut manifest = run("cat", &[&path]).json();
    manifest["config"] = json!(text);
    manifest["links"]
        .as_object_mut()
        .unwrap()
        .remove("config.toml");
    write(path, manifest.to_string());
    write(copy(), text);
    sh(&format!(
        "cd {TOOLKIT}; rm -rf config.toml .record.json /var/lib/gpukit/records"
    ))
    .ok();
    write(CONFIG, "# The site's.\n");
}

#[test]
fn an_edit_of_the_system_config_is_in_force_at_once_and_outlives_install_and_rollback() {
    sandboxed(Sandbox::plain(), || {
        node();
        call("old", INSTALL).ok();
        assert_eq!(start("all"), on("runc", true));
        assert!(!Path::new(CONFIG).exists() && config_named_by_status() == CONFIG);
        write(CONFIG, STRICT);
        assert_eq!(start("all"), on("runc", false));

        write(CONFIG, "# The site's.\n");
        sh(&format!(
            "{TOOLKIT}/nvidia-ctk config --in-place --set {KEY}=false"
        ))
        .ok();
        for step in ["gpukit status", INSTALL, "gpukit rollback", "gpukit status"] {
            call("new", step).ok();
            assert_eq!(start("all"), on("runc", false), "{step}");
        }
    });
}

#[test]
fn the_engines_runtime_is_the_default_whatever_becomes_of_the_files() {
    sandboxed(Sandbox::plain(), || {
        node();
        let engine = json!({"default-runtime": "s", "runtimes": {"s": {"path": "/opt/sandbox"}}});
        write(DAEMON_JSON, engine.to_string());
        write_program("/usr/local/bin/dockerd", "#!/bin/sh\n");
        call("new", "gpukit install --engine=docker --no-restart").ok();
        call("new", "gpukit set nvidia-container-runtime.log-level=warn").ok();
        for (damage, has_gpu) in [
            (format!(": >{CONFIG}"), None),
            (format!("echo '# Replaced.' >{CONFIG}"), Some(true)),
            (format!("rm {TOOLKIT}/.record.json"), Some(true)),
        ] {
            sh(&damage).ok();
            assert_eq!(start(""), on("sandbox", false), "{damage}");
            assert_eq!(start("all").map(|(_, has_gpu)| has_gpu), has_gpu);
        }
    });
}

#[test]
fn an_upgrade_keeps_all_that_the_first_releases_copy_had_and_so_does_the_way_back() {
    sandboxed(Sandbox::plain(), || {
        node();
        install_as_the_first_release();
        let mounts = "accept-nvidia-visible-devices-as-volume-mounts = true\n";
        write(copy(), format!("{STRICT}{mounts}{}", read(copy())));
        call("new", &format!("{INSTALL} --dry-run")).ok();
        assert_eq!(read(CONFIG), "# The site's.\n");
        call("new", INSTALL).ok();
        assert_eq!(config_named_by_status(), CONFIG);
        assert_has(
            &read(CONFIG),
            &["# The site's.", STRICT, mounts, "start-without-gpu"],
        );
        assert_eq!(start("all"), on("sandbox", false));

        write(
            CONFIG,
            format!("DISABLE-REQUIRE = true\n{} = false\n", KEY.to_uppercase()),
        );
        assert_has(
            &call("new", "gpukit rollback").ok(),
            &["earlier programs give out GPUs"],
        );
        assert_eq!(config_named_by_status(), copy());
        assert_eq!(start("all"), on("sandbox", false));
        // Those programs read keys only in lower case.
        assert!(toml(copy())[KEY] == false && toml(copy())["disable-require"] == true);
    });
}

#[test]
fn the_operators_installer_writes_the_accept_key_only_when_asked_and_a_rollback_keeps_it() {
    sandboxed(Sandbox::plain(), || {
        node();
        call("old", &format!("{OPERATOR} --{KEY}")).ok();
        assert_eq!(toml(copy())[KEY], true);
        call("old", OPERATOR).ok();
        assert!(toml(copy())[KEY].is_null() && config_named_by_status() == copy());

        for earlier in [OPERATOR, INSTALL] {
            call("old", earlier).ok();
            call("new", &format!("{OPERATOR} --{KEY}=false")).ok();
            call("new", "gpukit rollback").ok();
            assert_eq!(start("all"), on("runc", false), "{earlier}");
            call("new", "gpukit status").ok();
            call("old", &format!("{OPERATOR} --{KEY}")).ok();
        }
    });
}

#[test]
fn the_later_choice_of_a_failure_policy_wins() {
    sandboxed(Sandbox::plain(), || {
        node();
        let policy = || toml(CONFIG)["gpukit"]["on-gpu-failure"].clone();
        call("new", &format!("gpukit set {POLICY}=start-without-gpu")).ok();
        call("new", &format!("{INSTALL} --on-gpu-failure=refuse")).ok();
        call("new", "gpukit set nvidia-container-runtime.log-level=warn").ok();
        assert_eq!(policy(), "refuse");
        call("new", &format!("gpukit set {POLICY}=start-without-gpu")).ok();
        assert!(!call("new", INSTALL).ok().contains("--on-gpu-failure"));
        assert_eq!(policy(), "start-without-gpu");
    });
}

#[test]
fn a_failed_read_costs_neither_the_earlier_generation_nor_a_directory_that_is_no_toolkit() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        let install_without = |path: &str, flags: &str| {
            let fail = |read: &FileRead| read.path.starts_with(path).then_some(Errno::EIO);
            with_failed_reads(fail, || call("new", &format!("{INSTALL} {flags}")))
        };
        call("old", INSTALL).ok();
        install_without("/usr/local/nvidia/.gpukit/generations/1", "").ok();
        call("new", INSTALL).ok();
        call("new", "gpukit rollback").ok();

        write("/opt/toolkit/compiler", "the site's");
        install_without("/opt/toolkit", "--root=/opt").fails(&["/opt/toolkit"]);
        assert_eq!(read("/opt/toolkit/compiler"), "the site's");
    });
}

#[test]
fn the_effective_settings_name_the_config_in_force_and_each_values_origin() {
    sandboxed(Sandbox::plain(), || {
        node();
        let effective = || call("new", "gpukit settings --effective --json").json();
        let of = |name: &str| {
            let keys = effective()["keys"].as_array().unwrap().clone();
            let key = keys.into_iter().find(|key| key["key"] == name).unwrap();
            json!([key["value"], key["origin"]])
        };
        write(CONFIG, STRICT);
        call("new", "gpukit set nvidia-container-runtime.mode=legacy").ok();
        assert_eq!(effective()["file"], CONFIG);
        assert_eq!(of(KEY), json!([false, "file"]));
        assert_eq!(
            of("nvidia-container-runtime.mode"),
            json!(["legacy", "settings"])
        );
        assert_eq!(of("disable-require"), json!([false, "default"]));

        write(CONFIG, "# No longer strict.\n");
        call("new", OPERATOR).ok();
        assert_eq!(effective()["file"], config_named_by_status());
        assert_eq!(of("nvidia-container-cli.root"), json!(["/", "installer"]));
    });
}

#[test]
fn reset_fails_while_it_cannot_tell_whether_the_policy_is_a_setting() {
    sandboxed(Sandbox::plain(), || {
        node();
        call(
            "new",
            &format!("{INSTALL} --on-gpu-failure=start-without-gpu"),
        )
        .ok();
        write(STORE, "{");
        call("new", &format!("{INSTALL} --reset")).fails(&["settings.json is damaged"]);
        sh(&format!("rm {STORE}")).ok();
        call("new", &format!("{INSTALL} --reset")).ok();
        assert!(!read(CONFIG).contains("start-without-gpu"));
    });
}
