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

fn site(files: &[(&str, &str)]) -> Site {
    Site::new(Kind::Containerd, files)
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
    site(&[]).round_trip(&request(false), &[(MAIN, &after)]);
    site(&[(MAIN, "")]).round_trip(&request(false), &[(MAIN, &after)]);
    site(&[(MAIN, "# empty\n")])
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
    let plan = site(&[(MAIN, &before)]).round_trip(&request, &[(MAIN, &after)]);
    assert!(plan.notes[0].contains("config.toml, not into a drop-in"));
}

#[test]
fn the_import_that_holds_the_cri_section_is_the_one_edited() {
    let main = "version = 2\nimports = ['site.d/*.toml']\n[CRI2]\nsandbox_image = 'hidden'\n";
    let import = format!("{RUNC}{SYSTEMD}");
    let mut site = site(&[
        (MAIN, main),
        ("site.d/a.toml", &import),
        ("site.d/b.toml", "oom_score = 1\n"),
    ]);
    site.round_trip(
        &request(false),
        &[("site.d/a.toml", &(import + &with_systemd(NVIDIA)))],
    );
}

#[test]
fn version_3_gets_a_small_drop_in_before_its_import() {
    let before = version_3(&format!("version = 3 # new\n{RUNC}{SYSTEMD}"));
    let after = before.replace("new\n", "new\nimports = [\"DIR/conf.d/*.toml\"]\n");
    let mut site = site(&[(MAIN, &before)]);
    let plan = site.round_trip(
        &request(false),
        &[(MAIN, &after), (DROP_IN, &drop_in(&with_systemd(NVIDIA)))],
    );
    assert!(plan.changes[0].path.ends_with(DROP_IN));

    site.configure(&request(false));
    site.write(MAIN, &after.replace("true", "false"));
    site.undo = Replaced::default();
    site.configure(&request(false));
    assert!(site.read(DROP_IN).contains("SystemdCgroup = false"));
}

#[test]
fn our_import_wakes_no_unused_file_and_stays_for_a_later_one() {
    let mut unused = site(&[
        (MAIN, "version = 3\nimports = []\n"),
        ("conf.d/unused.toml", ""),
    ]);
    let main = "version = 3\nimports = [\"DIR/conf.d/*99-nvidia.toml\"]\n";
    unused.round_trip(
        &request(false),
        &[(MAIN, main), (DROP_IN, &drop_in(NVIDIA))],
    );

    let mut site = site(&[(MAIN, "version = 3\n")]);
    site.configure(&request(false));
    site.write("conf.d/later.toml", "");
    site.revert(&request(false));
    assert_eq!(
        site.files(),
        files(&[
            (MAIN, &main.replace("99-nvidia", "")),
            ("conf.d/later.toml", "")
        ])
    );
}

#[test]
fn in_a_pod_imports_are_host_paths() {
    let main = "version = 3\nimports = ['/etc/containerd/site.toml']\n";
    let import = version_3(&format!("{RUNC}{SYSTEMD}"));
    let mut site = site(&[(MAIN, main), ("site.toml", &import)]);
    let host = tempfile::tempdir().unwrap();
    fs::create_dir(host.path().join("etc")).unwrap();
    symlink(&site.directory, host.path().join("etc/containerd")).unwrap();
    site.engine.host = Host::at(host.path());
    site.engine.drop_in_host_path = Some("/etc/elsewhere/99-nvidia.toml".into());
    let after = main.replace("']", "', \"/etc/elsewhere/*.toml\"]");
    site.round_trip(
        &request(false),
        &[(MAIN, &after), (DROP_IN, &drop_in(&with_systemd(NVIDIA)))],
    );

    site.write(MAIN, &main.replace('3', "2"));
    site.write("site.toml", RUNC);
    assert_eq!(
        site.configure(&request(false)).changes[0].path,
        site.directory.path().join("site.toml")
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
    let mut site = site(&[(MAIN, before)]);
    site.round_trip(&request, &[(MAIN, &after)]);
    site.configure(&request);
    assert_eq!(site.low_level_runtimes(), ["/bin/crun", "runc", "crun"]);
}

#[test]
fn a_sandbox_shim_is_no_model_for_our_handler() {
    let before = format!(
        "version = 2\n[CRI2.containerd]\ndefault_runtime_name = 'kata'\nruntimes.kata.runtime_type = 'io.containerd.kata.v2'\n{RUNC}{SYSTEMD}"
    );
    site(&[(MAIN, &before)]).round_trip(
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
    let plan = site(&[(MAIN, before)]).round_trip(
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
    let mut site = site(&[]);
    site.configure(&request(true));
    site.write(MAIN, &(site.read(MAIN) + SYSTEMD));
    site.revert(&request(true));
    assert_eq!(site.read(MAIN), format!("version = 2\n{RUNC}{SYSTEMD}"));
}

fn frozen(version: u8) -> Site {
    let main = format!(
        "version = {version}\nimports = [\"DIR/conf.d/*.toml\"]\n[CRI2]\ncni.bin_dir = '/srv/cni'\nmax_container_log_line_size = 2\n{RUNC}"
    );
    let copy = format!(
        "version = 3\n[CRI3]\nmax_container_log_line_size = 1\nenable_selinux = true\ncni.bin_dirs = ['/opt/cni/bin']\n[CRI3.containerd]\ndefault_runtime_name = 'nvidia'\n{}",
        version_3(&format!("{RUNC}runtime_root = ''\n{NVIDIA}"))
    );
    site(&[
        (MAIN, &main.replace("CRI2", &format!("CRI{version}"))),
        (DROP_IN, &copy),
    ])
}

#[test]
fn a_frozen_drop_in_of_a_newer_version_moves_into_the_main_file() {
    let mut site = frozen(2);
    let main = site
        .read(MAIN)
        .replace("size = 2\n", "size = 2\nenable_selinux = true\n");
    let plan = site.configure(&request(false));
    assert_eq!(site.files(), files(&[(MAIN, &(main.clone() + NVIDIA))]));
    assert!(plan.changes[0].path.ends_with(MAIN));
    assert!(plan.notes[0].starts_with("max_container_log_line_size = 2 now takes effect"));
    site.revert(&request(false));
    assert_eq!(site.files(), files(&[(MAIN, &main)]));
}

#[test]
fn a_frozen_drop_in_shrinks_to_what_only_it_says() {
    let mut site = frozen(3);
    site.configure(&request(false));
    let own = "\n[CRI3]\nenable_selinux = true\n";
    assert_eq!(site.read(DROP_IN), drop_in(&format!("{own}{NVIDIA}")));
    site.revert(&request(false));
    assert_eq!(site.read(DROP_IN), drop_in(own));
}

#[test]
fn a_template_is_refused_and_its_rendering_is_read() {
    let rendered = format!("version = 2\n{RUNC}options.BinaryName = '/k3s/runc'\n");
    for template in ["{{ template \"base\" . }}\n", ""] {
        let mut site = site(&[("config.toml.tmpl", template), (MAIN, &rendered)]);
        site.engine.config.set_file_name("config.toml.tmpl");
        assert!(
            site.refusal()
                .starts_with("DIR/config.toml.tmpl is a Go template")
        );
        assert_eq!(
            site.engine
                .revert(&request(true), &site.undo)
                .unwrap()
                .changes,
            []
        );
        assert_eq!(site.low_level_runtimes()[0], "/k3s/runc");
    }
}

#[test]
fn the_first_source_that_works_fills_in_for_the_config() {
    let rendered = version_3(&format!("version = 3\n{RUNC}runtime_path = ''\n{SYSTEMD}"));
    let mut site = site(&[("rendered.toml", &rendered)]);
    site.engine.executable = Some(site.directory.path().join("absent"));
    site.engine.sources = vec![Source::Command];
    assert!(site.refusal().starts_with("cannot run DIR/absent"));
    site.engine
        .sources
        .push(Source::FileAt(site.directory.path().join("rendered.toml")));
    site.round_trip(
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
        let refusal = site(&[(MAIN, text), ("bad.toml", "=")]).refusal();
        assert!(refusal.starts_with(&format!("DIR/{cause}")), "{refusal}");
    }
}
