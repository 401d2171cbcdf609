use gpukit_install::engine::hook;

use super::*;

const DROP_IN: &str = "crio.conf.d/99-nvidia.toml";

#[test]
fn the_drop_in_inherits_from_the_default_of_the_other_drop_ins() {
    let main = "[crio.runtime.runtimes.crun]\nruntime_root = '/run/replaced'\n";
    let packaged = "[crio.runtime]\ndefault_runtime = 'crun'\n[crio.runtime.runtimes.crun]\nruntime_path = '/usr/libexec/crio/crun'\nmonitor_path = '/usr/libexec/crio/conmon'\n";
    let ours = r#"[crio.runtime.runtimes.nvidia]
monitor_path = "/usr/libexec/crio/conmon"
runtime_path = "/opt/gpu"
runtime_type = "oci"

[crio.runtime]
default_runtime = "nvidia"
"#;
    let mut fixture = Fixture::new(
        Kind::Crio,
        &[("crio.conf", main), ("crio.conf.d/10-crio.conf", packaged)],
    );
    assert!(
        fixture
            .round_trip(&request(true), &[(DROP_IN, ours)])
            .notes
            .is_empty()
    );

    fixture.write("crio.conf.d/zz", "crio.runtime.default_runtime = 'crun'\n");
    assert!(fixture.configure(&request(true)).notes[0].contains("overrides the default runtime"));
    assert_eq!(
        fixture.low_level_runtimes(),
        ["/usr/libexec/crio/crun", "runc", "crun"]
    );
}

#[test]
fn without_a_drop_in_the_main_file_is_added_to() {
    let main = "# ours\n[crio.runtime]\ndefault_runtime = 'crun'\n";
    let mut fixture = Fixture::new(Kind::Crio, &[("crio.conf", main)]);
    fixture.engine.drop_in = None;
    assert_eq!(fixture.low_level_runtimes(), ["crun", "runc"]);
    let added =
        "\n[crio.runtime.runtimes.nvidia]\nruntime_path = \"/opt/gpu\"\nruntime_type = \"oci\"\n";
    fixture.round_trip(&request(false), &[("crio.conf", &format!("{main}{added}"))]);
}

#[test]
fn a_drop_in_of_nvidias_is_removed_without_a_record() {
    let theirs = "[crio]\n  [crio.runtime]\n    default_runtime = \"nvidia\"\n    [crio.runtime.runtimes.nvidia]\n      runtime_path = \"/x\"\n";
    let mut fixture = Fixture::new(Kind::Crio, &[(DROP_IN, theirs)]);
    fixture.revert(&request(true));
    assert_eq!(fixture.files(), files(&[]));
}

#[test]
fn the_hook_file_runs_the_hook_for_every_container() {
    let fixture = Fixture::new(Kind::Crio, &[]);
    let path = fixture.directory.path().join("hooks.d/gpu.json");
    hook::configure(&path, "/opt/t/hook")
        .unwrap()
        .apply()
        .unwrap();
    let expected = serde_json::json!({
        "version": "1.0.0",
        "hook": {
            "path": "/opt/t/hook",
            "args": ["hook", "prestart"],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/t"],
        },
        "when": { "always": true, "commands": [".*"] },
        "stages": ["prestart"],
    });
    assert_eq!(fixture.read("hooks.d/gpu.json"), format!("{expected:#}\n"));
    assert_eq!(hook::configure(&path, "/opt/t/hook").unwrap().changes, []);
}
