//! `nvidia-ctk runtime configure` on real engines.

use std::path::Path;
use std::process::Command;

use gpukit_e2e::*;

const CONFIG: &str = "/etc/containerd/config.toml";
const DROP_IN: &str = "/etc/containerd/conf.d/99-nvidia.toml";
const DAEMON_JSON: &str = "/etc/docker/daemon.json";
const RUNTIME: &str = "/usr/bin/nvidia-container-runtime";
const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri""#;

fn configure(flags: &str) -> Outcome {
    sh(&format!("nvidia-ctk runtime configure {flags}"))
}

/// Configures containerd twice, and returns what the first run said.
fn configure_containerd(flags: &str) -> String {
    let flags = format!("--runtime=containerd {flags}");
    let (first, files) = (
        configure(&flags),
        "stat -c '%n %i %y' $(find /etc/containerd -type f)",
    );
    first.ok();
    let written = sh(files).ok();
    assert!(configure(&flags).stderr.contains("nothing to change"));
    assert_eq!(sh(files).ok(), written);
    first.stderr
}

/// Asserts that containerd's own reading of its config has each line. `TABLE: LINE` looks in the
/// table whose name ends so.
#[track_caller]
fn assert_loads(lines: &[&str]) {
    let dump = run("containerd", &["config", "dump"])
        .ok()
        .replace('\'', "\"");
    let mut table = "";
    let mut loaded = Vec::new();
    for line in dump.lines().map(str::trim) {
        match line.strip_suffix(']').filter(|_| line.starts_with('[')) {
            Some(header) => table = header,
            None => loaded.push(format!("{table}: {line}")),
        }
    }
    for line in lines {
        assert!(
            loaded.iter().any(|loaded| loaded.ends_with(line)),
            "no `{line}` in:\n{dump}"
        );
    }
}

#[track_caller]
fn assert_cri_starts() {
    Engine::Containerd.start();
    let plugins = Engine::Containerd.call(&["plugins", "ls"]).ok();
    let cri: Vec<_> = plugins
        .lines()
        .filter(|line| line.contains(".cri.") || line.contains(" cri "))
        .collect();
    assert!(
        !cri.is_empty() && cri.iter().all(|line| line.trim_end().ends_with(" ok")),
        "{plugins}"
    );
}

fn start_over(config: &str) {
    sh("rm -rf /etc/containerd").ok();
    write(CONFIG, config.replace("CRI", CRI));
}

fn edit(file: &str, from: &str, to: &str) {
    write(file, read(file).replace(from, to));
}

const SITE: &str = "# The site's own.
version = 2
[CRI]
  sandbox_image = 'site/pause:1'
  max_container_log_line_size = 111
  cni = { bin_dir = '/srv/cni' }
[CRI.containerd.runtimes.runc]
  runtime_type = 'io.containerd.runc.v2'
  options.SystemdCgroup = true
";

fn containerd_loads_what_we_wrote(suite: Part, merges: bool) {
    sandboxed(Sandbox::plain().suite(suite), || {
        let handler = &format!("runtimes.nvidia.options: BinaryName = \"{RUNTIME}\"");
        let inherited = "runtimes.nvidia.options: SystemdCgroup = true";
        let default = "default_runtime_name = \"nvidia\"";
        let cni = if merges {
            "bin_dirs = [\"/srv/cni\"]"
        } else {
            "bin_dir = \"/srv/cni\""
        };
        // containerd 1.6 has no CDI, and ignores the key.
        let has_cdi = !matches!(suite, Part::Bookworm);
        let cdi = if has_cdi {
            "enable_cdi = true"
        } else {
            handler
        };
        let site = [handler, inherited, cni, "= \"site/pause:1\""];

        // With no file at all, the built-in runc must remain the default.
        configure_containerd("");
        assert_loads(&[
            handler,
            "runtimes.runc: runtime_type = \"io.containerd.runc.v2\"",
        ]);
        assert_cri_starts();

        // The dump of containerd 2 is of a later version than this file.
        start_over(SITE);
        let said = configure_containerd("--config-source=command --set-as-default --cdi.enabled");
        assert_eq!(said.contains("not into a drop-in"), !merges, "{said}");
        assert_eq!(said.contains("has no CDI"), !has_cdi, "{said}");
        assert_eq!(Path::new(DROP_IN).exists(), merges);
        assert!(!merges || read(DROP_IN).contains("version = 2\n"));
        assert!(read(CONFIG).starts_with("# The site's own.\n"));
        edit(CONFIG, "111", "222");
        assert_loads(&[&site[..], &[default, cdi, "line_size = 222"]].concat());
        assert_cri_starts();

        // The CRI section is in a file that the administrator imports.
        let import = "/etc/containerd/conf.d/10-site.toml";
        start_over("version = 2\nimports = ['/etc/containerd/conf.d/*.toml']\n");
        write(import, SITE.replace("CRI", CRI));
        configure_containerd("");
        edit(import, "111", "333");
        assert_loads(&[&site[..], &["line_size = 333"]].concat());

        // A drop-in as NVIDIA's installer leaves it: the dump, with a handler added.
        start_over(SITE);
        let (version, section) = if merges {
            (3, "io.containerd.cri.v1.runtime")
        } else {
            (2, "io.containerd.grpc.v1.cri")
        };
        let dump = sh(&format!(
            "containerd config dump | awk '/^ *\\[/ {{ keep = /{section}/ }} keep'"
        ))
        .ok();
        let theirs = format!(
            "[plugins.'{section}'.containerd.runtimes.nvidia.options]\nBinaryName = '{RUNTIME}'"
        );
        write(DROP_IN, format!("version = {version}\n{dump}\n{theirs}\n"));
        edit(DROP_IN, "enable_selinux = false", "enable_selinux = true");
        edit(
            CONFIG,
            "version = 2",
            "version = 2\nimports = ['/etc/containerd/conf.d/*.toml']",
        );
        edit(CONFIG, "111", "444");
        assert_loads(&["line_size = 111"]);
        configure_containerd("");
        assert_loads(&[&site[..], &["line_size = 444", "enable_selinux = true"]].concat());
        let files = sh("cat $(find /etc/containerd -type f)").ok();
        assert!(
            !files.contains("selinux_category_range") && !files.contains("podsandbox"),
            "{files}"
        );
        assert_cri_starts();

        // The engine's own complete default, and on 1.x a file without a version.
        start_over(&run("containerd", &["config", "default"]).ok());
        edit(CONFIG, "SystemdCgroup = false", "");
        edit(CONFIG, "NoNewKeyring = false", "SystemdCgroup = true");
        configure_containerd("--set-as-default");
        assert_loads(&[handler, inherited, default]);
        assert_cri_starts();
        if !merges {
            start_over(
                &SITE
                    .replace("version = 2\n", "")
                    .replace("CRI", "plugins.cri"),
            );
            configure_containerd("--set-as-default --cdi.enabled");
            assert_loads(&[&site[..], &[default, cdi]].concat());
            assert_cri_starts();
        }
    });
}

#[test]
fn containerd_1_6_loads_what_we_wrote() {
    containerd_loads_what_we_wrote(Part::Bookworm, false);
}

#[test]
fn containerd_1_7_loads_what_we_wrote() {
    containerd_loads_what_we_wrote(Part::Trixie, false);
}

#[test]
fn containerd_2_loads_what_we_wrote() {
    containerd_loads_what_we_wrote(Part::Forky, true);
}

#[test]
fn the_oldest_and_the_newest_docker_list_the_runtime() {
    for suite in [Part::Bookworm, Part::Forky] {
        sandboxed(Sandbox::plain().suite(suite), || {
            let site = r#"{"bridge": "none", "iptables": false, "ip6tables": false, "labels": ["site=1"], "features": {"buildkit": true}}"#;
            write(DAEMON_JSON, site);
            let diff = configure("--dry-run=true --set-as-default=false").ok();
            assert!(
                diff.contains("\n+{") && !diff.contains("default-runtime"),
                "{diff}"
            );
            assert_eq!(read(DAEMON_JSON), site);

            configure("--set-as-default --enable-cdi").ok();
            assert!(read(DAEMON_JSON).contains(r#"{"buildkit": true,"cdi": true}"#));
            let info = Engine::Docker
                .start()
                .call(&["info", "--format", "{{json .}}"])
                .json();
            assert_eq!(
                info["Runtimes"]["nvidia"]["path"],
                "nvidia-container-runtime"
            );
            assert_eq!(info["DefaultRuntime"], "nvidia");
            assert_eq!(info["Labels"][0], "site=1");
        });
    }
}

#[test]
fn crio_gets_a_drop_in_or_a_hook_and_bad_input_is_refused() {
    sandboxed(Sandbox::plain(), || {
        configure("--runtime crio --nvidia-runtime-name gpu --runtime-path /opt/gpu").ok();
        let expected =
            "[crio.runtime.runtimes.gpu]\nruntime_path = \"/opt/gpu\"\nruntime_type = \"oci\"\n";
        assert_eq!(read("/etc/crio/crio.conf.d/99-nvidia.toml"), expected);
        configure("--runtime crio --nvidia-runtime-name gpu --runtime-path /opt/gpu --drop-in-config= --config /run/crio/crio.conf").ok();
        assert_eq!(read("/run/crio/crio.conf"), expected);

        let printed = configure("--config-mode=oci-hook");
        assert_eq!(printed.json()["hook"]["path"], format!("{RUNTIME}-hook"));
        configure("--config-mode=hook --oci-hook-path=/run/hooks/gpu.json").ok();
        assert_eq!(read("/run/hooks/gpu.json"), printed.stdout);

        write(DAEMON_JSON, "{\n// why\n}");
        for (flags, words) in [
            ("", "/etc/docker/daemon.json: line 2"),
            ("--runtime=podman", "not an engine"),
            ("--drop-in-config=/run/a", "no drop-in"),
            ("--nvidia-runtime-name=runc", "cannot have a runtime named"),
            ("--runtime=crio --runtime-path=gpu", "not absolute"),
            ("--runtime=crio --config-source=command", "cannot run crio"),
        ] {
            configure(flags).fails(&[words, "To fix"]);
        }
        assert_eq!(read(DAEMON_JSON), "{\n// why\n}");
    });
}

#[test]
fn an_edit_keeps_the_owner_and_a_user_can_configure_a_rootless_docker() {
    sandboxed(Sandbox::plain(), || {
        // Without /proc, a file cannot be written before it has a name.
        for prepare in ["true", "mount -t tmpfs none /proc"] {
            let file = "/run/daemon.json";
            write(file, "{}");
            let found = sh(&format!(
                "chown 12:34 {file}; chmod 640 {file}
                 unshare -m sh -ec '{prepare}; nvidia-ctk runtime configure --config={file}'
                 stat -c '%u:%g %a' {file}"
            ));
            assert_eq!(found.ok(), "12:34 640");
            assert!(found.stderr.contains("systemctl restart docker"));
            assert!(read(file).contains("nvidia-container-runtime"));
        }

        let file = "/run/home/.config/docker/daemon.json";
        let rootless = sh(&format!(
            "install -d -o 1000 /run/home
             setpriv --reuid 1000 --regid 1000 --clear-groups \
               nvidia-ctk runtime configure --runtime=docker --config={file}"
        ));
        rootless.ok();
        assert!(rootless.stderr.contains("systemctl --user restart docker"));
        assert!(read(file).contains("nvidia-container-runtime"));
    });
}

#[test]
fn no_kill_or_power_cut_leaves_crio_a_part_of_a_file() {
    sandboxed(Sandbox::plain(), || {
        let (directory, drop_in) = ("/run/crio.conf.d", "/run/crio.conf.d/99-nvidia.toml");
        let flags = format!("--runtime=crio --drop-in-config={drop_in}");
        configure(&flags).ok();
        let (before, old) = (Snapshot::of(directory), read(drop_in));
        let start = || {
            before.restore();
            let mut command = Command::new("nvidia-ctk");
            command.args(["runtime", "configure", "--set-as-default"]);
            command.args(flags.split(' '));
            command
        };
        configure(&format!("{flags} --set-as-default")).ok();
        let new = read(drop_in);
        let check = || {
            assert!(Path::new(drop_in).exists());
            for entry in std::fs::read_dir(directory).unwrap() {
                let text = read(entry.unwrap().path());
                assert!(text == old || text == new, "{text:?}");
            }
        };
        assert!(at_each_call(Signal::SIGKILL, start, |_, _| check()) > 3);
        assert!(after_each_power_cut(directory, &mut start(), |_| check()) > 1);
    });
}
