//! `gpukit doctor`: no alarm on a sound node, and one planted fault per check.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use gpukit_e2e::*;

use crate::common::*;
use crate::doctor_common::*;
use crate::plugin_kubelet::Daemon;

const SPEC: &str = "/etc/cdi/nvidia.yaml";

fn generate(path: &str) {
    run("gpukit", &["cdi", "generate", "--output", path]).ok();
}

fn remove(path: &str) {
    run("rm", &["-r", path]).ok();
}

#[test]
fn a_sound_node_raises_no_alarm_in_any_layout_from_the_host_or_a_container() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).with_mig(0, &[3, 2]).install();
        let contained = from_a_container();
        let host_layouts = Layout::ALL.map(|layout| (layout, "/"));
        for (layout, root) in host_layouts
            .into_iter()
            .chain([(Layout::Lib64, "/run/nvidia/driver")])
        {
            node.change(|node| {
                node.driver.layout = layout;
                (node.driver.root, node.dev_root) = (root.into(), root.into());
            });
            generate("/var/run/cdi/nvidia.json");
            for outcome in [doctor(), contained(&[])] {
                let words = [
                    "libcuda and NVML are there",
                    "2 of 2 GPUs healthy",
                    "up to date: ",
                ];
                assert_has(&no_alarm(&outcome), &words);
            }
        }
    });
}

#[test]
fn doctor_changes_nothing_and_says_what_a_user_cannot_see() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().install();
        write(CONFIG, "[nvidia-container-runtime]\nmode = 'auto'\n");
        let files = || {
            sh("find /dev /etc /run /var/lib -maxdepth 3 -printf '%p %T@\\n' 2>&1 | grep -v '^/dev/pts' | sort").ok()
        };
        let before = files();
        let mut transcript = Transcript::begin();
        assert_eq!(node.nvml_starts(), 1);
        assert!(files() == before);
        transcript.whole("A sound node", &doctor());

        sh("chmod 600 /dev/kmsg /etc/nvidia-container-runtime/config.toml").ok();
        let as_user = "setpriv --reuid 65534 --regid 65534 --clear-groups gpukit doctor --smoke";
        transcript.note("Without root", &sh(as_user));
        transcript.matches("doctor_sound");

        node.change(|node| {
            node.modules = vec![Module::Nvidia];
            node.device_nodes = false;
        });
        let before = files();
        let mut json = run("gpukit", &["doctor", "--json"]).json();
        for check in json["checks"].as_array_mut().unwrap() {
            let findings = check.as_object_mut().unwrap().remove("findings").unwrap();
            assert_eq!(findings[0]["status"], check["status"]);
        }
        assert!(files() == before);
        assert_eq!(node.modprobe_calls(), ["--dry-run nvidia-uvm"]);
        let detail = "nvidia-uvm is not loaded; the next GPU container will try to load it";
        assert_eq!(
            json["checks"].as_array().unwrap()[..2],
            [
                json!({"name": "pci", "status": "ok", "detail": "8 NVIDIA GPUs on the bus", "remedy": null}),
                json!({"name": "modules", "status": "warn", "detail": detail, "remedy": "run `sudo gpukit refresh`"}),
            ]
        );
    });
}

#[test]
fn a_service_of_the_agent_that_does_not_serve_is_a_warning() {
    without_engines(Sandbox::plain(), || {
        Node::default().with_gpus(2).install();
        generate("/var/run/cdi/nvidia.json");
        // The agent makes this directory whether or not there is a kubelet.
        fs::create_dir_all("/var/lib/kubelet/device-plugins/gpukit").unwrap();
        fs::create_dir_all("/run/gpukit").unwrap();
        let broken = std::os::unix::net::UnixListener::bind("/run/gpukit/api.sock").unwrap();
        let answering = std::thread::spawn(move || {
            let (mut stream, _) = broken.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            lines.take_while(|line| !line.is_empty()).for_each(drop);
            stream
                .write_all(b"HTTP/1.0 500 Error\r\n\r\nbroken")
                .unwrap();
        });
        assert_has(
            &doctor().stdout,
            &["warn  agent", "whether it is ready: broken"],
        );
        answering.join().unwrap();
        remove("/run/gpukit/api.sock");

        let _agent = Daemon::start("gpukit agent");
        eventually("doctor finds the agent", || {
            doctor().stdout.contains("no service has failed")
        });
        assert_has(&no_alarm(&doctor()), &["there is no kubelet"]);

        sh("gpukit set kubelet-device-plugins.nvidia.enabled=true").ok();
        eventually("doctor names the service", || {
            let found = doctor().stdout;
            (found.lines()).any(|line| line.starts_with("warn  agent") && line.contains("plugin"))
        });
    });
}

#[test]
fn each_fault_of_the_driver_is_named_with_its_remedy() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(4).with_version("550.1").install();
        let mut transcript = Transcript::begin();

        let link = format!("/sys/bus/pci/devices/{}/driver", node.gpus[1].bus_id);
        symlink("../../drivers/nouveau", &link);
        transcript.see("nouveau has a GPU");
        symlink("../../drivers/vfio-pci", &link);
        transcript.see("A GPU is set aside for virtual machines");
        symlink("../../drivers/nvidia", &link);

        node.change(|node| node.driver.version = "550.2".into());
        transcript.see("The libraries were upgraded under the module");
        transcript.note("The same, from a container", &from_a_container()(&[]));
        node.change(|node| node.driver.version = "550.1".into());

        for library in ["libcuda", "libnvidia-ml"] {
            let file = format!("/usr/lib64/{library}.so.550.1");
            fs::rename(&file, "/usr/aside").unwrap();
            transcript.see(&format!("{library} is missing"));
            fs::rename("/usr/aside", &file).unwrap();
        }

        remove("/dev/nvidia2");
        sh("rm /dev/nvidia-uvm; mknod /dev/nvidia-uvm c 499 0").ok();
        transcript.see_and_follow("One node is missing, and one has an old major");
        remove("/dev/char");
        fs::create_dir_all("/run/systemd/system").unwrap();
        transcript.see_and_follow("Under systemd, /dev/char has no links");
        remove("/run/systemd/system");

        node.change(|node| node.gpus[2].persistence = false);
        transcript.see("Persistence mode is off");
        node.change(|node| node.gpus[2].persistence = true);

        node.change(|node| node.modules.clear());
        transcript.see("The modules are not loaded");
        write(CONFIG, "[nvidia-container-cli]\nload-kmods = false\n");
        transcript.see("They may not be loaded either");
        remove(CONFIG);
        write_program(
            sh("command -v modprobe").ok(),
            "#!/bin/sh\necho \"modprobe: FATAL: Module $2 not found\" >&2\nexit 1\n",
        );
        transcript.see("They are not built for this kernel");

        node.change(|node| {
            node.gpus.clear();
            node.driver.files = Files::Absent;
        });
        transcript.see("There is no GPU and no driver");
        transcript.matches("doctor_driver");
    });
}

#[test]
fn sick_gpus_and_a_hung_nvml_are_findings() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().install();
        let mut transcript = Transcript::begin();
        node.raise_xid(1, 31, None);
        transcript.see("An application has a page fault");
        node.change(|node| node.gpus[5].sensors.celsius = 95);
        transcript.see("A GPU is hot");
        node.change(|node| {
            node.gpus[5].sensors.celsius = 40;
            node.gpus[3].lost = true;
        });
        node.raise_xid(3, 79, None);
        transcript.see("One GPU of eight has fallen off the bus");

        node.change(|node| node.gpus[3].lost = false);
        node.reboot();
        node.change(|node| node.gpus[6].set_mig(&[]));
        transcript.see("A GPU is in MIG mode with no instance");
        node.change(|node| node.nvml = Nvml::Hung);
        transcript.note("NVML hangs", &run("gpukit", &["doctor", "--smoke"]));
        transcript.matches("doctor_health");
    });
}

#[test]
fn the_fabric_manager_is_checked_only_where_there_is_an_nvswitch() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().with_nvlink_pairs().install();
        let mut transcript = Transcript::begin();
        let program = "/usr/bin/nv-fabricmanager";
        let install = |version: &str| {
            let script = format!(
                "#!/bin/sh\n[ \"$1\" = --version ] || read -r _\necho 'Fabric Manager version is : {version}'\n"
            );
            write_program(program, script);
        };
        node.change(|node| *node = node.clone().with_nvswitches());
        let _ = fs::remove_file(program);
        transcript.see("It is not installed");
        install("570.86.15");
        transcript.see("It has another version");
        install(&node.module_version);
        transcript.see("It is not running");

        let mut daemon = Command::new(program)
            .stdin(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        transcript.see("It runs");
        assert_has(
            &no_alarm(&from_a_container()(&[])),
            &["nv-fabricmanager", "is running"],
        );
        install("580.65.06");
        transcript.see("It runs, and its package was upgraded");
        daemon.kill().unwrap();
        daemon.wait().unwrap();
        transcript.matches("doctor_fabric");
    });
}

#[test]
fn each_fault_of_the_config_and_the_specs_is_named_with_its_remedy() {
    without_engines(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(2).install();
        let mut transcript = Transcript::begin();
        for (title, text) in [
            (
                "A key is misspelt",
                "[nvidia-container-runtime]\nlog-levl = 'debug'\n",
            ),
            (
                "The config is damaged",
                "disable-require = true\n[nvidia-container-cli\n",
            ),
            (
                "The low-level runtime is missing",
                "[nvidia-container-runtime]\nruntimes = ['/opt/runc']\n",
            ),
        ] {
            write(CONFIG, text);
            transcript.see(title);
        }
        transcript.note("The same, from a container", &from_a_container()(&[]));
        write(CONFIG, "[nvidia-container-runtime]\nmode = 'csv'\n");
        transcript.see("The mode is Jetson's");
        remove(CONFIG);

        write(
            SPEC,
            "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices: [\n",
        );
        write("/etc/cdi/other.json", "{\"kind\": \"example.com/nic\"");
        transcript.see("Our spec and another vendor's are broken");
        remove("/etc/cdi");
        generate(SPEC);
        generate("/etc/cdi/copy.json");
        transcript.see("Two specs name the same devices");
        remove("/etc/cdi/copy.json");
        write(
            SPEC,
            read(SPEC).replace("path: /usr/bin/", "path: /opt/gone/"),
        );
        transcript.see_and_follow("A spec's hook is gone");

        node.change(|node| node.upgrade("580.65.06"));
        transcript.see("A spec is stale, and only the GPU runtime reads it");
        write_program("/usr/bin/podman", "#!/bin/sh\n");
        transcript.see_and_follow("A spec is stale, and podman reads it");
        node.change(|node| {
            (node.gpus[0].minor, node.gpus[1].minor) = (node.gpus[1].minor, node.gpus[0].minor)
        });
        transcript.see("The GPUs have swapped their minors");
        generate("/var/run/cdi/nvidia.json");
        transcript.see_and_follow("A newer spec hides the stale one");
        remove("/run/cdi");
        remove("/usr/bin/podman");

        run("mount", &["-t", "tmpfs", "tmpfs", "/sys/fs"]).ok();
        write("/sys/fs/selinux/enforce", "1");
        write("/sys/fs/selinux/booleans/container_use_devices", "0 0");
        transcript.see("SELinux is enforcing, with an older policy");
        let boolean = "/sys/fs/selinux/booleans/container_use_xserver_devices";
        write(boolean, "0 0");
        transcript.see("SELinux is enforcing");
        write(boolean, "1 1");
        transcript.see("The boolean is set");
        transcript.matches("doctor_config");
    });
}

#[test]
fn each_fault_of_the_toolkit_the_engines_and_kubernetes_is_named_with_its_remedy() {
    without_engines(Sandbox::plain(), || {
        let _node = Node::default().with_gpus(2).install();
        let mut transcript = Transcript::begin();
        let contained = from_a_container();
        let (containerd, docker) = ("/etc/containerd/config.toml", "/etc/docker/daemon.json");
        write(containerd, "version = 2\n");
        transcript.see("No engine has a GPU runtime");
        write(docker, "{\n  \"runtimes\": {\n");
        transcript.see("An engine's config is damaged");
        write(
            docker,
            r#"{"runtimes": {"nvidia": {"path": "/opt/old/nvidia-container-runtime"}}}"#,
        );
        transcript.see("A handler's program is gone");
        write(docker, "{}");

        run("gpukit", &["install", "--no-restart", "--set-as-default"]).ok();
        transcript.see("The toolkit is installed");
        assert_has(
            &no_alarm(&contained(&[])),
            &["is intact", "docker has nvidia (the default)"],
        );
        assert_has(
            &no_alarm(&run("gpukit", &["doctor", "--smoke"])),
            &["asked /usr/local/nvidia/toolkit/nvidia-container-runtime for GPU 1"],
        );

        fs::create_dir_all("/var/lib/kubelet/pods").unwrap();
        transcript.see_and_follow("Any pod can take GPUs");
        let plugin = "/etc/nvidia-k8s-device-plugin/settings.yaml";
        let listing = |strategy: &str| {
            format!("version: v1\nflags:\n  plugin:\n    deviceListStrategy: {strategy}\n")
        };
        write(plugin, listing("envvar"));
        transcript.see("The plugin lists GPUs by the variable that the runtime ignores");
        write(plugin, listing("volume-mounts"));
        transcript.see_and_follow("The plugin lists GPUs by mounts that the runtime ignores");
        write(plugin, listing("cdi-cri") + "    passDeviceSpec: true\n");
        transcript.see("A key of the plugin is misspelt");
        write(plugin, listing("[telepathy]"));
        transcript.see("The plugin's config is wrong");
        remove(plugin);

        remove("/usr/local/nvidia/toolkit/gpukit-runtime");
        transcript.see("A program of the toolkit is gone");
        transcript.matches("doctor_engines");
    });
}
