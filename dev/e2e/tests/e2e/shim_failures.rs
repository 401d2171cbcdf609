//! The failure table of docs/runtime.md, row by row.

use std::fs;
use std::time::Duration;

use gpukit_e2e::*;

use crate::common::*;

const LENIENT: &str = "[gpukit]\non-gpu-failure = \"start-without-gpu\"\n";
const SANDBOX_RUNTIME: &str =
    "[nvidia-container-runtime]\nruntimes = [\"/opt/sandbox\", \"runc\"]\n";

type Damage = (fn(), &'static str);

/// Each way of damaging the config, and what the error then says.
const DAMAGES: [Damage; 7] = [
    (
        || write(CONFIG, "[nvidia-container-runtime]\nruntimes = [\"/opt/sa"),
        "line 2",
    ),
    (|| write(CONFIG, [0; 300]), "NUL bytes"),
    (
        || write(CONFIG, "\n\ndisable-require = \"no\""),
        "line 3: `disable-require` cannot be \"no\"",
    ),
    (
        || write(CONFIG, "#".repeat(2 << 20)),
        "larger than the limit",
    ),
    (|| fs::create_dir(CONFIG).unwrap(), "it is a directory"),
    (|| drop(run("mkfifo", &[CONFIG]).ok()), "not a regular file"),
    (|| symlink("/gone", CONFIG), "No such file"),
];

fn clear_config() {
    sh(&format!(
        "rm -rf {CONFIG}; mkdir -p /etc/nvidia-container-runtime"
    ))
    .ok();
}

/// The middle column: a container that wants no GPU, and every other command.
#[track_caller]
fn assert_ordinary_containers_work() {
    let bundle = Bundle::new(&Image::debian());
    let container = bundle.start();
    assert_eq!(container.state()["status"], "running");
    assert_eq!(container.exec(&["/bin/echo", "in"]).ok(), "in");
    container.call(&["delete", "--force"], &[]).ok();
}

/// The last column, under both policies. `site` is the rest of the config.
#[track_caller]
fn assert_policy_decides(site: &str, words: &[&str]) {
    write(CONFIG, format!("# The site's.\n{site}"));
    assert_ordinary_containers_work();
    assert_has(&asking("all").run(&[PROBE]).fails(words), &["To fix:"]);

    write(
        CONFIG,
        format!("{LENIENT}{}", site.replace("[gpukit]\n", "")),
    );
    let bundle = asking("all").runtime_flags(&["--log", "/run/engine.log"]);
    assert_eq!(starts_without_gpu(&bundle), "");
    assert_has(
        &read("/run/engine.log"),
        &[&["level=warning", "without a GPU"], words].concat(),
    );
    fs::remove_file("/run/engine.log").unwrap();
}

fn install_sandbox_runtime() {
    write_program(
        "/opt/sandbox",
        "#!/bin/sh\necho >>/run/sandbox.calls\nexec runc \"$@\"\n",
    );
}

#[test]
fn no_config_at_the_default_path_means_the_defaults() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        assert_ordinary_containers_work();
        let report = asking("1").probe(&[]);
        assert_eq!(
            (report.gpu_minors(), &*report.stderr),
            (minors(&node, [1]), "")
        );
    });
}

#[test]
fn a_damaged_config_stops_only_gpu_containers_and_never_grants_on_defaults() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        for (damage, cause) in DAMAGES {
            clear_config();
            damage();
            assert_ordinary_containers_work();
            asking("all")
                .run(&[PROBE])
                .fails(&[CONFIG, cause, "To fix:"]);
        }
        let annotated = |devices| asking("").annotation("cdi.k8s.io/plugin", devices);
        assert_has(
            &starts_without_gpu(&annotated("vendor.com/nic=0")),
            &["leaving vendor.com/nic=0 to the engine"],
        );
        annotated("vendor.com/nic=0,nvidia.com/gpu=0")
            .run(&[PROBE])
            .fails(&[CONFIG]);
        clear_config();
        let named = |bundle: Bundle| {
            bundle.runtime("env").runtime_flags(&[
                "NVIDIA_CTK_CONFIG_FILE_PATH=/etc/named.toml",
                "nvidia-container-runtime",
            ])
        };
        assert_has(
            &starts_without_gpu(&named(asking(""))),
            &["GPU containers cannot be served"],
        );
        named(asking("all"))
            .run(&[PROBE])
            .fails(&["/etc/named.toml", "No such file"]);
        assert_eq!(node.nvml_starts(), 0);
    });
}

#[test]
fn the_runtime_the_policy_and_the_accept_keys_outlive_a_damaged_config() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        install_sandbox_runtime();
        write(CONFIG, format!("{SANDBOX_RUNTIME}{LENIENT}"));
        assert_eq!(asking("1").probe(&[]).gpu_minors(), minors(&node, [1]));
        node.reboot();
        for (damage, cause) in DAMAGES {
            clear_config();
            damage();
            write("/run/sandbox.calls", "");
            assert_has(
                &starts_without_gpu(&asking("all")),
                &["without a GPU", cause],
            );
            assert_eq!(read("/run/sandbox.calls"), "\n");
        }

        clear_config();
        let strict = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n\
                      accept-nvidia-visible-devices-as-volume-mounts = true\n";
        write(CONFIG, format!("{strict}{SANDBOX_RUNTIME}"));
        assert_ordinary_containers_work();
        write(CONFIG, [0; 10]);
        // What an image has baked in was no request before, so it is none now.
        starts_without_gpu(&asking("all"));
        let allocated = asking("all").bind("/dev/null", "/var/run/nvidia-container-devices/0", &[]);
        allocated.run(&[PROBE]).fails(&["NUL bytes"]);

        // Plain runc would take the container out of the administrator's sandbox.
        fs::remove_file("/opt/sandbox").unwrap();
        asking("")
            .run(&[PROBE])
            .fails(&["cannot find a low-level runtime: tried /opt/sandbox"]);
    });
}

#[test]
fn a_config_cut_at_any_length_is_either_valid_or_falls_back_on_the_record() {
    sandboxed(Sandbox::plain(), || {
        Node::default().install();
        for (path, name) in [
            ("/opt/sandbox", "sandbox"),
            ("/usr/local/sbin/runc", "default"),
        ] {
            write_program(path, format!("#!/bin/sh\necho {name}\n"));
        }
        let whole =
            format!("# Für uns\n{SANDBOX_RUNTIME}[nvidia-container-cli]\nload-kmods = true\n");
        let [ordinary, gpu] =
            ["", "0"].map(|ids| asking(ids).runtime("/usr/bin/nvidia-container-runtime"));
        let create = |bundle: &Bundle| {
            bundle.save(&[PROBE]);
            Outcome::of(
                bundle
                    .command()
                    .args(["create", "id"])
                    .current_dir(bundle.directory())
                    .env("PATH", ""),
            )
        };
        let mut refused = 0;
        for length in 0..whole.len() {
            write(CONFIG, &whole);
            assert_eq!(create(&ordinary).ok(), "sandbox");
            let cut = &whole.as_bytes()[..length];
            write(CONFIG, cut);
            let text = String::from_utf8_lossy(cut);
            let last_line = text.rsplit('\n').next().unwrap();
            let is_comment = last_line.starts_with('#');
            let is_whole_line = last_line.is_empty() || whole.lines().any(|line| line == last_line);
            let valid = length > 0 && (is_whole_line || is_comment);
            let expected = if valid && !text.contains("runtimes") {
                "default"
            } else {
                "sandbox"
            };
            assert_eq!(create(&ordinary).ok(), expected, "{text:?}");
            if valid {
                assert_eq!(create(&gpu).ok(), expected, "{text:?}");
                assert!(read(gpu.config_path()).contains("/dev/nvidiactl"));
            } else {
                create(&gpu).fails(&[CONFIG, if length > 0 { "line " } else { "empty" }]);
                refused += 1;
            }
        }
        assert!(refused > whole.len() / 2);
    });
}

#[test]
fn the_policy_decides_when_the_driver_is_absent_mismatched_or_hung() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let sound = node.clone();
        asking("all").probe(&[]);

        node.change(|node| node.driver.version = "580.65.06".into());
        assert_policy_decides("", &["mismatch", "570.124.06", "580.65.06"]);

        node.change(|node| (node.modules, node.driver.files) = (vec![], Files::Absent));
        assert_policy_decides("", &["no NVIDIA driver is installed or loaded"]);

        node.change(|node| {
            *node = Node {
                nvml: Nvml::Hung,
                ..sound.clone()
            }
        });
        assert_policy_decides("[gpukit]\ndiscovery-timeout-seconds = 1", &["NVML hangs"]);

        node.change(|node| node.nvml = Nvml::Slow(Duration::from_millis(50)));
        write(CONFIG, "# The defaults.");
        assert_eq!(asking("1").probe(&[]).gpu_minors(), minors(&node, [1]));
    });
}

#[test]
fn containers_start_without_a_gpu_while_the_configured_driver_container_is_down() {
    let elsewhere = "gpukit.driver-container = true\n";
    for (root, extra) in [("/run/nvidia/driver", ""), ("/opt/operator", elsewhere)] {
        sandboxed(Sandbox::plain(), || {
            let mut node = Node::default()
                .with(|node| node.driver.root = root.into())
                .install();
            let up = node.clone();
            write(
                CONFIG,
                format!("{extra}nvidia-container-cli.root = '{root}'"),
            );
            assert_eq!(asking("1").probe(&[]).gpu_minors(), minors(&node, [1]));
            let down: [fn(&mut Node); 2] = [
                |node| node.modules.clear(),
                |node| node.driver.files = Files::Absent,
            ];
            for change in down {
                node.change(change);
                for devices in ["all", "management.nvidia.com/gpu=all"] {
                    assert_has(
                        &starts_without_gpu(&asking(devices)),
                        &["driver container is not ready"],
                    );
                }
                node.change(|node| *node = up.clone());
            }
            assert_eq!(node.modprobe_calls(), [""; 0]);

            // A mismatch is not a driver on its way up.
            node.change(|node| node.driver.version = "580.65.06".into());
            asking("all").run(&[PROBE]).fails(&["mismatch"]);
        });
    }
}

#[test]
fn nothing_of_ours_has_to_be_sound_or_writable() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        write(
            CONFIG,
            "nvidia-container-runtime.debug = '/no/such/directory/log'",
        );
        let assert_served = || assert_eq!(asking("1").probe(&[]).gpu_minors(), minors(&node, [1]));
        assert_served();
        sh("for file in $(find /run/gpukit /var/lib/gpukit/records -type f); do echo '{\"format\"' >$file; done").ok();
        assert_served();
        sh("for directory in /run/gpukit /var/lib/gpukit; do mount -t tmpfs -o ro none $directory; done")
            .ok();
        assert_ordinary_containers_work();
        assert_served();

        fs::remove_file("/usr/bin/gpukit").unwrap();
        assert_ordinary_containers_work();
        asking("1")
            .run(&[PROBE])
            .fails(&["cannot find the program gpukit", "same directory"]);
    });
}

#[test]
fn a_closed_or_unread_output_does_not_stop_the_hand_over() {
    sandboxed(Sandbox::plain(), || {
        let script =
            "#!/bin/sh\n(grep SigIgn /proc/$$/status; readlink /proc/$$/fd/2) >/run/seen\n";
        write("/usr/bin/low-level", script);
        sh("chmod +x /usr/bin/low-level").ok();
        write(CONFIG, "nvidia-container-runtime.runtimes = ['low-level']");
        // With no bundle there, the shim warns.
        let shim = ["nvidia-container-runtime", "create", "-b", "/absent", "id"];

        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = std::process::Command::new(shim[0]);
        let status = command.args(&shim[1..]).stderr(writer).status().unwrap();
        assert!(status.success(), "{status}");
        let seen = read("/run/seen");
        let ignored = u64::from_str_radix(seen.split_whitespace().nth(1).unwrap(), 16).unwrap();
        assert_eq!(ignored >> 12 & 1, 0, "the runtime ignores SIGPIPE");

        sh(&format!("{} <&- >&- 2>&-", shim.join(" "))).ok();
        assert!(read("/run/seen").contains("/dev/null"));
    });
}
