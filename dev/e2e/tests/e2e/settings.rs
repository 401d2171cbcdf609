//! The settings commands, with no daemon.

use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;
use serde_json::json;

pub(crate) const P: &str = "settings.kubernetes.device-plugins.nvidia";
pub(crate) const R: &str = "settings.nvidia-container-runtime";
pub(crate) const CONFIG: &str = "/etc/nvidia-container-runtime/config.toml";
const TOOLKIT: &str = "/usr/local/nvidia/toolkit";
pub(crate) const INSTALLED_CONFIG: &str =
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml";
pub(crate) const YAML: &str = "/etc/nvidia-k8s-device-plugin/settings.yaml";
pub(crate) const STORE: &str = "/var/lib/gpukit/settings/settings.json";
pub(crate) const JOURNAL: &str = "/var/lib/gpukit/settings/journal.json";
pub(crate) const UNIT: &str = "nvidia-k8s-device-plugin.service";
pub(crate) const DROP_IN: &str =
    "/etc/systemd/system/nvidia-k8s-device-plugin.service.d/exec-start.conf";
pub(crate) const SITE_CONFIG: &str = "# Ours.\r\n\
    accept-nvidia-visible-devices-as-volume-mounts=false # audited\r\n\r\n\
    [nvidia-container-runtime]\r\n  log-level = 'error'\r\n  site-key = 1\r\n";

/// Runs gpukit with these words as its arguments.
pub(crate) fn gpukit(words: &str) -> Outcome {
    run("gpukit", &words.split(' ').collect::<Vec<_>>())
}

/// Returns what a command that succeeds says on standard error.
#[track_caller]
pub(crate) fn said(words: &str) -> String {
    let outcome = gpukit(words);
    assert_eq!(outcome.ok(), "");
    outcome.stderr
}

pub(crate) fn files() -> [Option<String>; 4] {
    [CONFIG, YAML, DROP_IN, STORE].map(|path| std::fs::read_to_string(path).ok())
}

#[test]
fn containers_obey_each_step_of_bottlerockets_sequence() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let by_variable = Bundle::new(&Image::debian()).gpus("1");
        let by_mount = Bundle::new(&Image::debian())
            .gpus("/var/run/nvidia-container-devices")
            .bind("/dev/null", "/var/run/nvidia-container-devices/2", &["ro"]);
        let served = |bundle: &Bundle, gpu: usize| {
            let report = bundle.probe(&["libcuda.so.1"]);
            let served = report.loads("libcuda.so.1");
            assert_eq!(
                report.gpu_minors(),
                Vec::from_iter(served.then_some(node.gpus[gpu].minor))
            );
            served
        };
        let accepted = || (served(&by_mount, 2), served(&by_variable, 1));
        let config = |mounts: bool, variable: bool| {
            format!(
                "accept-nvidia-visible-devices-as-volume-mounts = {mounts}\n\
                 accept-nvidia-visible-devices-envvar-when-unprivileged = {variable}\n"
            )
        };
        let fix = format!("gpukit set {R}.visible-devices-envvar-when-unprivileged=true");
        assert!(served(&by_variable, 1));

        let told = said(&format!("set {P}.pass-device-specs=true"));
        let yaml = read(YAML);
        assert_eq!(
            yaml.split_once('\n').unwrap().1,
            "version: v1\nflags:\n  migStrategy: none\n  failOnInitError: true\n  plugin:\n    \
             passDeviceSpecs: true\n    deviceListStrategy: volume-mounts\n    \
             deviceIDStrategy: index\n"
        );
        assert_eq!(read(CONFIG), config(true, false));
        assert!(!Path::new(DROP_IN).exists(), "there is no unit");
        for words in [
            "unprivileged: unset -> false (default)",
            "only to privileged containers",
            CONFIG,
            YAML,
            "Not restarted",
        ] {
            assert!(told.contains(words) && !told.contains("warning"), "{told}");
        }
        assert_eq!(accepted(), (true, false));

        assert!(said(&format!("set {P}.device-list-strategy=envvar")).contains(&fix));
        let yaml = yaml.replace("volume-mounts", "envvar");
        assert_eq!(
            [read(YAML), read(CONFIG)],
            [yaml.clone(), config(true, false)]
        );
        assert_eq!(accepted(), (true, false));

        assert!(said(&format!("set {P}.device-id-strategy=uuid")).contains(&fix));
        let yaml = yaml.replace("index", "uuid");
        assert_eq!(
            [read(YAML), read(CONFIG)],
            [yaml.clone(), config(true, false)]
        );
        assert_eq!(accepted(), (true, false));

        assert!(said(&format!("set {R}.visible-devices-as-volume-mounts=false")).contains(&fix));
        assert_eq!(read(CONFIG), config(false, false));
        assert_eq!(accepted(), (false, false));

        let told = said(&format!(
            "set {R}.visible-devices-envvar-when-unprivileged=true"
        ));
        assert!(
            !told.contains("warning") && !told.contains("restarted"),
            "{told}"
        );
        assert_eq!([read(YAML), read(CONFIG)], [yaml, config(false, true)]);
        assert!(!served(&by_mount.gpus("void"), 2) && served(&by_variable, 1));

        // No container sees this policy before the config is damaged.
        said(&format!("set {R}.on-gpu-failure=start-without-gpu"));
        write(CONFIG, "\0\0\0");
        assert!(!served(&by_variable, 1));
    });
}

#[test]
fn the_sites_files_are_kept_and_given_back() {
    sandboxed(Sandbox::plain(), || {
        said(&format!("set {R}.cuda-compat=false"));
        assert_eq!(read(CONFIG), "[gpukit]\ncuda-compat = false\n");
        assert!(!Path::new(YAML).exists());
        said(&format!("unset {R}.cuda-compat"));
        assert!(!Path::new(CONFIG).exists());

        write(CONFIG, SITE_CONFIG);
        write(YAML, "flags: {migStrategy: mixed}\n");
        write(
            format!("/usr/lib/systemd/system/{UNIT}"),
            "[Service]\nExecStart=/bin/true\n",
        );
        sh(&format!("chmod 640 {CONFIG}")).ok();
        let before = files();
        let change =
            format!("{P}.pass-device-specs=false {R}.log-level=debug {R}.driver-root=/srv");
        let diff = gpukit(&format!("set --dry-run {change}")).ok();
        for line in [
            "-  log-level = 'error'",
            "+  log-level = \"debug\"",
            "+[Service]",
            "-flags: {",
        ] {
            assert!(diff.contains(line), "{diff}");
        }
        assert_eq!(files(), before);

        assert!(
            said(&format!("set {change}")).contains(&format!("Not restarted: {UNIT}, as systemd"))
        );
        assert_eq!(
            read(CONFIG),
            "# Ours.\r\naccept-nvidia-visible-devices-as-volume-mounts=true # audited\r\n\
             accept-nvidia-visible-devices-envvar-when-unprivileged = false\r\n\r\n\
             [nvidia-container-runtime]\r\n  log-level = \"debug\"\r\n  site-key = 1\r\n\r\n\
             [nvidia-container-cli]\r\nroot = \"/srv\"\r\n"
        );
        assert_eq!(sh(&format!("stat -c %a {CONFIG}")).ok(), "640");
        let copies = "grep -rl migStrategy.*mixed /var/lib/gpukit | xargs stat -c '%a %n'";
        assert_eq!(
            sh(copies).ok(),
            "600 /var/lib/gpukit/settings/displaced.json"
        );
        assert_eq!(
            sh(&format!("cat {STORE}")).json(),
            json!({"format": 1, "settings": {
                "kubelet-device-plugins.nvidia.pass-device-specs": false,
                "nvidia-container-runtime.driver-root": "/srv",
                "nvidia-container-runtime.log-level": "debug",
            }})
        );

        let inodes = || run("stat", &["-c%i", CONFIG, YAML, DROP_IN, STORE]).ok();
        let (written, rendered) = (inodes(), files());
        assert_eq!(said(&format!("set {change}")), "Nothing changed\n");
        assert_eq!(inodes(), written);
        sh(&format!("rm {YAML}")).ok();
        said(&format!("set {change}"));
        assert_eq!(files(), rendered);

        said(&format!("unset {P} {R}"));
        assert_eq!(files()[..3], before[..3]);
        assert!(!Path::new(DROP_IN).parent().unwrap().exists());
    });
}

#[test]
fn get_apply_and_the_listing_speak_as_apiclient_does() {
    sandboxed(Sandbox::plain(), || {
        assert_eq!(gpukit("get").ok(), "{}");
        write(
            "/srv/a b.toml",
            format!("[{P}]\ndevice-id-strategy = 'uuid'\n[{R}]\nmode = 'cdi'\n"),
        );
        let later = r#"{"settings": {"nvidia-container-runtime": {"mode": "legacy"}}}"#;
        let mut apply = Command::new("gpukit");
        Outcome::with_input(apply.args(["apply", "file:///srv/a%20b.toml", "-"]), later).ok();
        let quiet =
            said(r#"--log-level error set -j {"nvidia-container-runtime":{"log-level":"warn"}}"#);
        assert_eq!(quiet, "");

        let plugin = json!({"nvidia": {"device-id-strategy": "uuid"}});
        let runtime = json!({"log-level": "warn", "mode": "legacy"});
        let all = json!({"settings": {"kubelet-device-plugins": plugin, "nvidia-container-runtime": runtime}});
        assert_eq!(gpukit("get").ok(), format!("{all:#}"));
        assert_eq!(gpukit("get settings.nv settings.kube").json(), all);
        assert_eq!(
            gpukit(&format!("get {P}")).json(),
            json!({"settings": {"kubernetes": {"device-plugins": plugin}}})
        );
        assert_eq!(
            gpukit("get nvidia-container-runtime.mode").json(),
            json!({"settings": {"nvidia-container-runtime": {"mode": "legacy"}}})
        );
        assert_eq!(gpukit("get nothing").ok(), "{}");
        assert!(
            sh("gpukit get | gpukit apply 2>&1")
                .ok()
                .contains("Nothing changed")
        );
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups gpukit";
        assert_eq!(sh(&format!("{as_nobody} get")).json(), all);
        sh(&format!("{as_nobody} set {R}.mode=cdi")).fails(&["run as root"]);

        assert!(gpukit("settings").ok().contains(
            "device-id-strategy\n  How GPUs are named in that list.\n  Type:    one of index, uuid\n  \
             Default: index, once any device plugin key is set\n  Value:   \"uuid\""
        ));
        let first = &gpukit("settings --json").json()[0];
        assert_eq!(
            (&first["value"], &first["in_force"]),
            (&json!(null), &json!(true))
        );
        let schema = include_str!("../../../../docs/settings.schema.json");
        assert_eq!(gpukit("settings --schema").ok(), schema.trim_end());
        assert!(said(&format!("set {P}.time-slicing.replicas=4")).contains("no effect yet"));
        assert_eq!(gpukit("set").code, Some(2));
        assert_eq!(gpukit("set a=b --json {}").code, Some(2));
    });
}

#[test]
fn what_is_refused_changes_nothing() {
    sandboxed(Sandbox::plain(), || {
        let good = format!("set {P}.device-id-strategy=uuid {R}.mode=legacy");
        let refused = |words: &str, expected: &[&str]| {
            let before = files();
            gpukit(words).fails(expected);
            assert_eq!(files(), before);
            assert!(!Path::new(JOURNAL).exists());
        };
        said(&format!("set {R}.log-level=debug"));
        refused(
            &format!("{good} {P}.device-list-strategy=env"),
            &["envvar, volume-mounts, cdi-cri"],
        );
        refused(
            &format!("{good} {R}.cuda-compt=true"),
            &[&format!("use {R}.cuda-compat")],
        );
        refused(
            &format!("{good} {P}.mps.replicas=49"),
            &["mps.replicas", "2 to 48"],
        );
        write(
            "/srv/bad.toml",
            format!("[{R}]\nmode = 'cdi'\nlog-level = 5\n"),
        );
        refused("apply /srv/bad.toml", &["/srv/bad.toml: line 3"]);
        refused("apply /dev/zero", &["/dev/zero", "1024 KiB"]);

        // The second file cannot be written, after the first has been.
        sh("mkdir /etc/nvidia-k8s-device-plugin; mount -t tmpfs -o ro none /etc/nvidia-k8s-device-plugin").ok();
        refused(&good, &["rolled back", YAML]);
        sh("umount /etc/nvidia-k8s-device-plugin").ok();

        write(format!("/run/systemd/system/{UNIT}"), "[Service]\n");
        refused(&good, &["systemctl", "`systemctl status` answers"]);
        sh("rm -r /run/systemd/system").ok();

        let config = read(CONFIG);
        write(CONFIG, format!("{config}runtimes = 3\n"));
        refused(&good, &[CONFIG, "runtimes"]);
        write(CONFIG, config);

        for (store, cause) in [
            ("", "damaged"),
            (r#"{"format": 1, "settings": {"nvidia-"#, "damaged"),
            (r#"{"format": 1}"#, "damaged"),
            (r#"{"format": 2, "settings": {}}"#, "newer release"),
            (
                r#"{"format": 1, "settings": {"nvidia-container-runtime.mode": "later"}}"#,
                "newer release",
            ),
        ] {
            write(STORE, store);
            for command in [&good, "unset settings", "get"] {
                refused(command, &[STORE, cause, "move"]);
            }
        }
        sh(&format!("rm {STORE}")).ok();
        said(&good);
        assert!(!read(CONFIG).contains("debug"));
    });
}

#[test]
fn an_installed_toolkit_follows_and_goes_back_to_the_sites_rules() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let bundle = Bundle::new(&Image::debian())
            .gpus("1")
            .runtime(&format!("{TOOLKIT}/nvidia-container-runtime"));
        let served = || bundle.probe(&[]).gpu_minors() == [node.gpus[1].minor];
        let allow = format!("set {R}.visible-devices-envvar-when-unprivileged=true");
        write(
            CONFIG,
            "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n",
        );
        said(&allow);
        gpukit("install --no-runtime-config").ok();
        let again = gpukit("install --no-runtime-config").ok();
        assert!(again.contains("nothing to change"), "{again}");
        assert!(served());
        assert!(said("unset settings").contains(CONFIG));
        assert!(!served());

        said(&allow);
        assert!(served());
        gpukit("status").ok();
        run("rm", &[CONFIG]).ok();
        gpukit("install --no-runtime-config").ok();
        assert!(served());

        said(&format!("set {R}.on-gpu-failure=start-without-gpu"));
        write(CONFIG, "\0\0\0");
        assert!(!served());
    });
}

#[test]
fn access_is_never_widened_in_silence() {
    sandboxed(Sandbox::plain(), || {
        let warnings = |words: &str| said(&format!("--log-level warn {words}"));
        let (mounts, variable) = (
            format!("{R}.visible-devices-as-volume-mounts"),
            format!("{R}.visible-devices-envvar-when-unprivileged"),
        );
        let warns = |words: &str, key: &str| {
            let told = warnings(words);
            let fix = format!("gpukit set {key}=false");
            assert!(told.contains("widens") && told.contains(&fix), "{told}");
        };
        write(CONFIG, SITE_CONFIG);
        warns(&format!("set {P}.pass-device-specs=true"), &mounts);
        warns(&format!("unset {P}"), &variable);

        assert_eq!(warnings(&format!("set {mounts}=true")), "");
        write(CONFIG, SITE_CONFIG);
        for level in ["debug", "trace"] {
            warns(&format!("set {R}.log-level={level}"), &mounts);
            assert!(read(CONFIG).contains("volume-mounts=false"));
        }
        let namespaces = "nri-plugin.allowed-namespaces";
        assert_eq!(
            warnings(&format!("set nri-plugin.enabled=true {namespaces}=ml")),
            ""
        );
        assert!(warnings(&format!(r#"set {namespaces}=["*"]"#)).contains("any pod may take one"));
        assert!(warnings(&format!("unset {namespaces}")).contains("no namespace is listed"));
        assert_eq!(warnings("unset settings"), "");
        assert_eq!(read(CONFIG), SITE_CONFIG);
    });
}

#[test]
fn a_linked_config_stays_a_link_and_a_broken_link_is_not_filled_in() {
    sandboxed(Sandbox::plain(), || {
        let (target, set) = ("/srv/site/gpu.toml", format!("set {R}.log-level=debug"));
        sh("mkdir -p /etc/nvidia-container-runtime").ok();
        symlink(target, CONFIG);
        gpukit(&set).fails(&[CONFIG, "link to a file that is missing"]);
        assert!(!Path::new(target).exists());

        write(target, SITE_CONFIG);
        said(&set);
        assert!(Path::new(CONFIG).is_symlink() && read(target).contains("debug"));
        said("unset settings");
        assert_eq!(read(target), SITE_CONFIG);
    });
}

#[test]
fn the_plugins_files_do_not_stand_in_the_way_of_runtime_keys() {
    sandboxed(Sandbox::plain(), || {
        sh(&format!("mkdir -p {YAML} $(dirname {DROP_IN})")).ok();
        symlink("/dev/null", DROP_IN);
        said(&format!("set {R}.mode=legacy"));
        gpukit(&format!("set {P}.enabled=true")).fails(&[YAML]);
        said("unset settings");
        assert!(Path::new(YAML).is_dir() && Path::new(DROP_IN).is_symlink());
    });
}

#[test]
fn a_recorded_sandbox_runtime_is_not_swapped_for_one_in_the_callers_path() {
    sandboxed(Sandbox::plain(), || {
        write(
            CONFIG,
            "[nvidia-container-runtime]\nruntimes = ['sandbox', 'runc']\n",
        );
        write_program("/opt/engine/sandbox", "#!/bin/sh\necho sandbox\n");
        let as_engine = "PATH=/opt/engine:$PATH";
        sh(&format!("{as_engine} gpukit set {R}.log-level=warn")).ok();
        said(&format!("set {R}.log-level=error"));
        write(CONFIG, "\0\0\0");
        let listed = sh(&format!("{as_engine} nvidia-container-runtime list"));
        assert_eq!(listed.ok(), "sandbox");
    });
}
