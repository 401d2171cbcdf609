use std::os::unix::fs::symlink;

use gpukit_install::engine::Source;
use gpukit_linux::host::Host;

use super::*;

const MAIN: &str = "config.toml";
const DROP_IN: &str = "conf.d/99-nvidia.toml";

const RUNC: &str = r#"
[CRI2.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"#;
const NVIDIA: &str = r#"
[CRI2.containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"

[CRI2.containerd.runtimes.nvidia.options]
BinaryName = "/opt/gpu"
"#;
const SYSTEMD: &str =
    "[CRI2.containerd.runtimes.runc.options]\nSystemdCgroup = true # as the kubelet\n";

fn fixture(files: &[(&str, &str)]) -> Fixture {
    Fixture::new(Kind::Containerd, files)
}

fn with_systemd(handler: &str) -> String {
    handler.replace("BinaryName", "SystemdCgroup = true\nBinaryName")
}

fn version_3(text: &str) -> String {
    text.replace("CRI2", "CRI3")
}

fn drop_in(text: &str) -> String {
    version_3(&format!(
        "# GPU runtimes, added by gpukit.\nversion = 3\n{text}"
    ))
}

#[test]
fn a_missing_or_empty_file_gets_a_version_and_keeps_the_built_in_runc() {
    let after = format!("version = 2\n{RUNC}{NVIDIA}");
    fixture(&[]).round_trip(&request(false), &[(MAIN, &after)]);
    fixture(&[(MAIN, "")]).round_trip(&request(false), &[(MAIN, &after)]);
    fixture(&[(MAIN, "# empty\n")])
        .round_trip(&request(false), &[(MAIN, &format!("# empty\n{after}"))]);
}

#[test]
fn version_2_is_edited_in_place_and_inherits_systemd_cgroups() {
    let before = format!("version = 2\n[CRI2]\n  sandbox_image = 'mine'\n{RUNC}{SYSTEMD}");
    let after = before.replace("'mine'\n", "'mine'\n  enable_cdi = true\n")
        + &with_systemd(NVIDIA)
        + "\n[CRI2.containerd]\ndefault_runtime_name = \"nvidia\"\n";
    let request = Request {
        enable_cdi: true,
        ..request(true)
    };
    let plan = fixture(&[(MAIN, &before)]).round_trip(&request, &[(MAIN, &after)]);
    assert!(plan.notes[0].contains("config.toml, not into a drop-in"));
}

#[test]
fn the_import_that_holds_the_cri_section_is_the_one_edited() {
    let main = "version = 2\nimports = ['local.d/*.toml']\n[CRI2]\nsandbox_image = 'hidden'\n";
    let import = format!("{RUNC}{SYSTEMD}");
    let mut fixture = fixture(&[
        (MAIN, main),
        ("local.d/a.toml", &import),
        ("local.d/b.toml", "oom_score = 1\n"),
    ]);
    fixture.round_trip(
        &request(false),
        &[("local.d/a.toml", &(import + &with_systemd(NVIDIA)))],
    );
}

#[test]
fn version_3_gets_a_small_drop_in_before_its_import() {
    let before = version_3(&format!("version = 3 # new\n{RUNC}{SYSTEMD}"));
    let after = before.replace("new\n", "new\nimports = [\"DIR/conf.d/*.toml\"]\n");
    let mut fixture = fixture(&[(MAIN, &before)]);
    let plan = fixture.round_trip(
        &request(false),
        &[(MAIN, &after), (DROP_IN, &drop_in(&with_systemd(NVIDIA)))],
    );
    assert!(plan.changes[0].path.ends_with(DROP_IN));

    fixture.configure(&request(false));
    fixture.write(MAIN, &after.replace("true", "false"));
    fixture.undo = Replaced::default();
    fixture.configure(&request(false));
    assert!(fixture.read(DROP_IN).contains("SystemdCgroup = false"));
}

#[test]
fn our_import_wakes_no_unused_file_and_stays_for_a_later_one() {
    let mut unused = fixture(&[
        (MAIN, "version = 3\nimports = []\n"),
        ("conf.d/unused.toml", ""),
    ]);
    let main = "version = 3\nimports = [\"DIR/conf.d/*99-nvidia.toml\"]\n";
    unused.round_trip(
        &request(false),
        &[(MAIN, main), (DROP_IN, &drop_in(NVIDIA))],
    );

    let mut fixture = fixture(&[(MAIN, "version = 3\n")]);
    fixture.configure(&request(false));
    fixture.write("conf.d/later.toml", "");
    fixture.revert(&request(false));
    assert_eq!(
        fixture.files(),
        files(&[
            (MAIN, &main.replace("99-nvidia", "")),
            ("conf.d/later.toml", "")
        ])
    );
}

#[test]
fn in_a_pod_imports_are_host_paths() {
    let main = "version = 3\nimports = ['/etc/containerd/local.toml']\n";
    let import = version_3(&format!("{RUNC}{SYSTEMD}"));
    let mut fixture = fixture(&[(MAIN, main), ("local.toml", &import)]);
    let host = tempfile::tempdir().unwrap();
    fs::create_dir(host.path().join("etc")).unwrap();
    symlink(&fixture.directory, host.path().join("etc/containerd")).unwrap();
    fixture.engine.host = Host::at(host.path());
    fixture.engine.drop_in_host_path = Some("/etc/elsewhere/99-nvidia.toml".into());
    let after = main.replace("']", "', \"/etc/elsewhere/*.toml\"]");
    fixture.round_trip(
        &request(false),
        &[(MAIN, &after), (DROP_IN, &drop_in(&with_systemd(NVIDIA)))],
    );

    fixture.write(MAIN, &main.replace('3', "2"));
    fixture.write("local.toml", RUNC);
    assert_eq!(
        fixture.configure(&request(false)).changes[0].path,
        fixture.directory.path().join("local.toml")
    );
}

#[test]
fn the_former_default_is_inherited_from_and_restored() {
    let before = "version = 2\n[CRI2.containerd]\ndefault_runtime_name = 'fast' # ours\nruntimes = { runc = { snapshotter = 'a' }, fast = { container_annotations = ['x'], options.BinaryName = '/bin/crun' } }\n";
    let handler = r#", nvidia = { runtime_type = "io.containerd.runc.v2", container_annotations = ["x", "cdi.k8s.io/*"], options = { BinaryName = "/opt/gpu" } } }"#;
    let after = before
        .replace("'fast'", "\"nvidia\"")
        .replace(" }\n", &format!("{handler}\n"));
    let request = Request {
        container_annotations: vec!["cdi.k8s.io/*".into()],
        ..request(true)
    };
    let mut fixture = fixture(&[(MAIN, before)]);
    fixture.round_trip(&request, &[(MAIN, &after)]);
    fixture.configure(&request);
    assert_eq!(fixture.low_level_runtimes(), ["/bin/crun", "runc", "crun"]);
}

#[test]
fn a_sandbox_shim_is_no_model_for_our_handler() {
    let before = format!(
        "version = 2\n[CRI2.containerd]\ndefault_runtime_name = 'kata'\nruntimes.kata.runtime_type = 'io.containerd.kata.v2'\n{RUNC}{SYSTEMD}"
    );
    fixture(&[(MAIN, &before)]).round_trip(
        &request(false),
        &[(MAIN, &(before.clone() + &with_systemd(NVIDIA)))],
    );
}

#[test]
fn version_1_keeps_its_names_and_the_legacy_default_is_a_table() {
    let before = "disabled_plugins = ['cri']\n";
    let handler = format!("{NVIDIA}Runtime = \"/opt/gpu\"\n");
    let default = handler.replace("runtimes.nvidia", "default_runtime");
    let after = format!("{before}{RUNC}{handler}{default}").replace("CRI2", "plugins.cri");
    let plan = fixture(&[(MAIN, before)]).round_trip(
        &Request {
            legacy: true,
            ..request(true)
        },
        &[(MAIN, &after)],
    );
    assert!(plan.notes.iter().any(|note| note.contains("turns off CRI")));
}

#[test]
fn what_the_site_built_on_survives_a_revert() {
    let mut fixture = fixture(&[]);
    fixture.configure(&request(true));
    fixture.write(MAIN, &(fixture.read(MAIN) + SYSTEMD));
    fixture.revert(&request(true));
    assert_eq!(fixture.read(MAIN), format!("version = 2\n{RUNC}{SYSTEMD}"));
}

fn frozen(version: u8) -> Fixture {
    let main = format!(
        "version = {version}\nimports = [\"DIR/conf.d/*.toml\"]\n[CRI2]\ncni.bin_dir = '/srv/cni'\nmax_container_log_line_size = 2\n{RUNC}"
    );
    let copy = format!(
        "version = 3\n[CRI3]\nmax_container_log_line_size = 1\nenable_selinux = true\ncni.bin_dirs = ['/opt/cni/bin']\n[CRI3.containerd]\ndefault_runtime_name = 'nvidia'\n{}",
        version_3(&format!("{RUNC}runtime_root = ''\n{NVIDIA}"))
    );
    fixture(&[
        (MAIN, &main.replace("CRI2", &format!("CRI{version}"))),
        (DROP_IN, &copy),
    ])
}

#[test]
fn a_frozen_drop_in_of_a_newer_version_moves_into_the_main_file() {
    let mut fixture = frozen(2);
    let main = fixture
        .read(MAIN)
        .replace("size = 2\n", "size = 2\nenable_selinux = true\n");
    let plan = fixture.configure(&request(false));
    assert_eq!(fixture.files(), files(&[(MAIN, &(main.clone() + NVIDIA))]));
    assert!(plan.changes[0].path.ends_with(MAIN));
    assert!(plan.notes[0].starts_with("max_container_log_line_size = 2 now takes effect"));
    fixture.revert(&request(false));
    assert_eq!(fixture.files(), files(&[(MAIN, &main)]));
}

#[test]
fn a_frozen_drop_in_shrinks_to_what_only_it_says() {
    let mut fixture = frozen(3);
    fixture.configure(&request(false));
    let own = "\n[CRI3]\nenable_selinux = true\n";
    assert_eq!(fixture.read(DROP_IN), drop_in(&format!("{own}{NVIDIA}")));
    fixture.revert(&request(false));
    assert_eq!(fixture.read(DROP_IN), drop_in(own));
}

#[test]
fn a_template_is_refused_and_its_rendering_is_read() {
    let rendered = format!("version = 2\n{RUNC}options.BinaryName = '/k3s/runc'\n");
    for template in ["{{ template \"base\" . }}\n", ""] {
        let mut fixture = fixture(&[("config.toml.tmpl", template), (MAIN, &rendered)]);
        fixture.engine.config.set_file_name("config.toml.tmpl");
        assert!(
            fixture
                .refusal()
                .starts_with("DIR/config.toml.tmpl is a Go template")
        );
        assert_eq!(
            fixture
                .engine
                .revert(&request(true), &fixture.undo)
                .unwrap()
                .changes,
            []
        );
        assert_eq!(fixture.low_level_runtimes()[0], "/k3s/runc");
    }
}

#[test]
fn the_first_source_that_works_fills_in_for_the_config() {
    let rendered = version_3(&format!("version = 3\n{RUNC}runtime_path = ''\n{SYSTEMD}"));
    let mut fixture = fixture(&[("rendered.toml", &rendered)]);
    fixture.engine.executable = Some(fixture.directory.path().join("absent"));
    fixture.engine.sources = vec![Source::Command];
    assert!(fixture.refusal().starts_with("cannot run DIR/absent"));
    fixture.engine.sources.push(Source::FileAt(
        fixture.directory.path().join("rendered.toml"),
    ));
    fixture.round_trip(
        &request(false),
        &[(
            MAIN,
            &format!("version = 2\n{RUNC}{}", with_systemd(NVIDIA)),
        )],
    );
}

#[test]
fn a_bad_file_is_named_with_its_cause() {
    for (text, cause) in [
        (
            "version = 2\n[plugins\n",
            "config.toml: line 2 is not valid TOML",
        ),
        (
            "imports = ['bad.toml']",
            "bad.toml: line 1 is not valid TOML",
        ),
        (
            "imports = ['gone.toml']",
            "config.toml: it imports DIR/gone.toml, which is not there",
        ),
        (
            "imports = 'a'",
            "config.toml: imports is not a list of strings",
        ),
        (
            "version = '2'",
            "config.toml: version is \"2\", not a whole number",
        ),
        (
            "version = 2\nplugins = 1",
            "config.toml: cannot set CRI2.containerd",
        ),
    ] {
        let refusal = fixture(&[(MAIN, text), ("bad.toml", "=")]).refusal();
        assert!(refusal.starts_with(&format!("DIR/{cause}")), "{refusal}");
    }
}
