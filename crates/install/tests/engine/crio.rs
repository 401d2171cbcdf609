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
    let mut site = Site::new(
        Kind::Crio,
        &[("crio.conf", main), ("crio.conf.d/10-crio.conf", packaged)],
    );
    assert!(
        site.round_trip(&request(true), &[(DROP_IN, ours)])
            .notes
            .is_empty()
    );

    site.write("crio.conf.d/zz", "crio.runtime.default_runtime = 'crun'\n");
    assert!(site.configure(&request(true)).notes[0].contains("overrides the default runtime"));
    assert_eq!(
        site.low_level_runtimes(),
        ["/usr/libexec/crio/crun", "runc", "crun"]
    );
}

#[test]
fn without_a_drop_in_the_main_file_is_added_to() {
    let main = "# ours\n[crio.runtime]\ndefault_runtime = 'crun'\n";
    let mut site = Site::new(Kind::Crio, &[("crio.conf", main)]);
    site.engine.drop_in = None;
    assert_eq!(site.low_level_runtimes(), ["crun", "runc"]);
    let added =
        "\n[crio.runtime.runtimes.nvidia]\nruntime_path = \"/opt/gpu\"\nruntime_type = \"oci\"\n";
    site.round_trip(&request(false), &[("crio.conf", &format!("{main}{added}"))]);
}

#[test]
fn a_drop_in_of_nvidias_is_removed_without_a_record() {
    let theirs = "[crio]\n  [crio.runtime]\n    default_runtime = \"nvidia\"\n    [crio.runtime.runtimes.nvidia]\n      runtime_path = \"/x\"\n";
    let mut site = Site::new(Kind::Crio, &[(DROP_IN, theirs)]);
    site.revert(&request(true));
    assert_eq!(site.files(), files(&[]));
}

#[test]
fn the_hook_file_runs_the_hook_for_every_container() {
    let site = Site::new(Kind::Crio, &[]);
    let path = site.directory.path().join("hooks.d/gpu.json");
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
    assert_eq!(site.read("hooks.d/gpu.json"), format!("{expected:#}\n"));
    assert_eq!(hook::configure(&path, "/opt/t/hook").unwrap().changes, []);
    hook::revert(&path).unwrap().apply().unwrap();
    assert_eq!(site.files(), files(&[]));
}
