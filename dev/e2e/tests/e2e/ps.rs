//! `gpukit ps`.

use gpukit_e2e::*;

use crate::common::*;
use crate::holders_fixture::*;

const BUSYBOX: &str = "localhost/busybox:test";

#[test]
fn ps_shows_idle_and_busy_containers_host_processes_and_what_cannot_be_attributed() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_mig(7, &[3, 3]).install();
        let bundles = [
            asking("0,1"),
            of_pod(hooked(asking("1")), "research", "train-0").user(65534, 65534),
            asking("all"),
            asking("7:1"),
            // As from before gpukit was installed.
            Bundle::new(&Image::debian()).runtime("runc").device(
                "/dev/nvidia0",
                195,
                node.gpus[5].minor,
            ),
            asking("void"),
        ];
        let running = bundles.each_ref().map(Bundle::start);
        let [pair, _, all, mig, old, _] = bundles.each_ref().map(id_of);
        let idle = ps();
        let names = [
            format!("0={pair}"),
            format!("1={pair}"),
            "1=main".into(),
            format!("5={old}"),
            format!("7:1={mig}"),
        ];
        assert_eq!(holders(&idle, "name"), names);
        assert_eq!(
            holders(&idle, "memory_mib"),
            ["0=0", "1=0", "1=0", "5=0", "7:1=0"]
        );
        assert_eq!(idle["idle_with_all"][0]["container_id"], json!(all));
        assert_eq!(idle["warnings"], json!([]));

        let [in_pair, in_pod, in_all, in_mig, ..] = running.each_ref().map(pid_of);
        running[0]
            .call(
                &["exec", "--detach", "--pid-file", "/run/second"],
                &["sleep", "3600"],
            )
            .ok();
        let (second, script, xorg) = (
            read("/run/second").parse().unwrap(),
            host_process(),
            host_process(),
        );
        node.change(|node| {
            let on = GpuProcess::new;
            node.gpus[1].processes = vec![
                GpuProcess {
                    work: Work::Both,
                    ..on(in_pair, 1000, 30)
                },
                on(second, 24, 10),
                on(in_pod, 2048, 55),
            ];
            node.gpus[2].processes = vec![GpuProcess {
                work: Work::Mps,
                ..on(in_all, 300, 9)
            }];
            node.gpus[3].processes = vec![
                on(script, 70, 0),
                GpuProcess {
                    is_foreign: true,
                    ..on(3_999_999, 500, 80)
                },
            ];
            node.gpus[3].sensors.memory_used_mib = 12;
            node.gpus[4].processes = vec![GpuProcess {
                work: Work::Graphics,
                memory_mib: None,
                ..on(xorg, 0, 0)
            }];
            node.gpus[7].processes = vec![GpuProcess {
                mig: Some(1),
                ..on(in_mig, 4000, 99)
            }];
        });
        let busy = ps();
        let expected = [
            "0=0", "1=1024", "1=2048", "2=300", "3=70", "4=null", "5=0", "7:1=4000",
        ];
        assert_eq!(holders(&busy, "memory_mib"), expected);
        let expected = [
            "0=0", "1=40", "1=55", "2=null", "3=0", "4=0", "5=0", "7:1=null",
        ];
        assert_eq!(holders(&busy, "utilization"), expected);
        let shared = &device(&busy, "1")["holders"];
        assert_eq!(shared[0]["pids"], json!([in_pair, second]));
        for (field, value) in [
            ("pod", "train-0"),
            ("namespace", "research"),
            ("user", "nobody"),
        ] {
            assert_eq!(shared[1][field], value);
        }
        assert_eq!(device(&busy, "2")["holders"][0]["container_id"], json!(all));
        let host = device(&busy, "3");
        assert_eq!(
            (
                &host["holders"][0]["name"],
                &host["holders"][0]["container_id"]
            ),
            (&json!("sleep"), &Value::Null)
        );
        assert_eq!(
            host["unattributed"],
            json!({"pids": [3_999_999], "memory_mib": 512})
        );
        let free = busy["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|gpu| gpu["free"] == true);
        assert_eq!(
            Vec::from_iter(free.map(|gpu| &gpu["index"])),
            ["4", "6", "7:0"]
        );
        assert_eq!(
            (&host["state"], &host["uuid"]),
            (&json!("healthy"), &json!(node.gpus[3].uuid))
        );
        let text = sh("gpukit ps | tr -s ' '").ok();
        assert_has(
            &text,
            &[
                "1 healthy research/train-0/main",
                " 2048 MiB 55%",
                "6 healthy (free)",
                "7 healthy (MIG)",
            ],
        );
        assert_has(
            &text,
            &[
                &format!("3 healthy sleep (pid {script})"),
                "(unattributed) - - - - 512 MiB",
            ],
        );
        let frames = sh("gpukit ps --json --watch 100ms | head -n 2").ok();
        assert_eq!(
            frames
                .lines()
                .filter(|line| line.contains("train-0"))
                .count(),
            2
        );

        // A user cannot look into these containers, and learns of them from their records.
        let seen = sh("setpriv --reuid 4321 --regid 4321 --clear-groups gpukit ps --json").json();
        let expected = [
            "0=0", "1=1024", "1=2048", "2=300", "3=70", "4=null", "5=0", "7:1=4000",
        ];
        assert_eq!(holders(&seen, "memory_mib"), expected);

        // From another PID namespace the same numbers mean other processes.
        sh("mkdir /host; mount --rbind / /host").ok();
        let inside = sh("unshare --pid --fork gpukit ps --json").json();
        assert_eq!(
            holders(&inside, "memory_mib"),
            ["0=null", "1=null", "1=null", "5=null", "7:1=null"]
        );
        assert_eq!(device(&inside, "1")["unattributed"]["memory_mib"], 3072);
        assert_has(&inside["warnings"].to_string(), &["PID namespace"]);
        sh("mount --make-rprivate /host; umount -l /host; rmdir /host").ok();

        // Those who hold a GPU are still shown when it is lost, or NVML hangs.
        node.change(|node| node.gpus[5].lost = true);
        let lost = ps();
        assert_eq!(device(&lost, "5")["state"], "unhealthy");
        assert_eq!(device(&lost, "5")["holders"][0]["name"], json!(old));
        write(CONFIG, "gpukit.discovery-timeout-seconds = 1");
        node.change(|node| node.nvml = Nvml::Hung);
        let hung = ps();
        assert_eq!(holders(&hung, "name"), names);
        assert_has(&hung["warnings"].to_string(), &["NVML hangs"]);
    });
}

#[test]
fn ps_names_the_containers_of_every_engine_and_route_with_or_without_a_record() {
    let sandbox = Sandbox::plain()
        .suite(Part::Forky)
        .podman()
        .needs(Part::Tools);
    sandboxed(sandbox, || {
        let mut node = Node::default()
            .with(|node| node.modify_device_files = false)
            .install();
        sh(GENERATE).ok();
        Engine::Containerd.start();
        Engine::Docker.start_after("nvidia-ctk runtime configure --runtime=docker");
        Engine::Podman.start();
        let docker = "docker run -d --network none";
        for (start, end) in [
            (format!("{docker} --name flag --gpus device=0"), ""),
            (
                format!("{docker} --name runtime --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1"),
                "",
            ),
            (format!("{docker} --name cdi --device nvidia.com/gpu=2"), ""),
            (
                format!("{docker} --name privileged --privileged --gpus device=3"),
                "",
            ),
            (
                format!("{docker} --name monitor --device nvidia.com/gpu=all"),
                "",
            ),
            (format!("{docker} --name builder --privileged"), ""),
            (format!("{docker} --name plain"), ""),
            (
                format!("{docker} --name none --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=none"),
                "",
            ),
            (
                "podman run -d --name podman --device nvidia.com/gpu=4".into(),
                "",
            ),
            (
                "podman run -d --rm --name volatile --device nvidia.com/gpu=5".into(),
                "",
            ),
            ("ctr run -d --cpu-shares 0 --gpus 6".into(), "task"),
        ] {
            sh(&format!("{start} {BUSYBOX} {end} sleep 3600")).ok();
        }
        let names = [
            "0=flag",
            "1=runtime",
            "2=cdi",
            "3=privileged",
            "4=podman",
            "5=volatile",
            "6=task",
        ];
        let report = ps();
        assert_eq!(holders(&report, "name"), names);
        assert_eq!(
            holders(&report, "image")[..6],
            [0, 1, 2, 3, 4, 5].map(|gpu| format!("{gpu}={BUSYBOX}"))
        );
        assert_eq!(
            device(&report, "2")["holders"][0]["container_id"],
            sh("docker inspect -f {{.Id}} cdi").ok()
        );
        assert_eq!(report["idle_with_all"][0]["name"], "monitor");

        // A member of the group docker may not read Docker's files, but may ask it.
        sh("groupadd -f docker; useradd -G docker member; chgrp docker /run/docker.sock").ok();
        let as_member =
            || sh("setpriv --reuid member --regid member --init-groups gpukit ps --json").json();
        assert_eq!(holders(&as_member(), "name"), names);
        assert_eq!(as_member()["warnings"], json!([]));

        // Without records, as for containers from before the install, root sees the same.
        sh("rm -r /run/gpukit/grants").ok();
        assert_has(&as_member()["warnings"].to_string(), &["only root can see"]);
        let report = ps();
        assert_eq!(holders(&report, "name"), names);
        assert_eq!(report["idle_with_all"][0]["name"], "monitor");
        // Root has recorded them for the others.
        assert_eq!(as_member()["warnings"], json!([]));
        let pid = |name| {
            sh(&format!("docker inspect -f {{{{.State.Pid}}}} {name}"))
                .ok()
                .parse()
                .unwrap()
        };
        node.change(|node| {
            node.gpus[7].processes = ["monitor", "builder"]
                .map(|name| GpuProcess::new(pid(name), 1, 0))
                .into()
        });
        assert_eq!(holders(&ps(), "name")[7..], ["7=monitor", "7=builder"]);

        sh("docker kill flag runtime cdi privileged monitor builder; podman kill -a; ctr task kill -s KILL task").ok();
        eventually("no container is left", || holders(&ps(), "name").is_empty());
    });
}

#[test]
fn compute_instances_of_one_gpu_instance_count_its_memory_once() {
    sandboxed(Sandbox::plain(), || {
        let mut node = Node::default().with_gpus(1).with_mig(0, &[3, 3]);
        for (ci, device) in (0..).zip(node.gpus[0].mig.iter_mut().flatten()) {
            (device.gi, device.ci, device.ci_slices) = (1, ci, 1);
        }
        let process = GpuProcess::new(host_process(), 4000, 0);
        node.gpus[0].processes = vec![GpuProcess {
            mig: Some(0),
            ..process
        }];
        node.install();
        let report = ps();
        assert_eq!(holders(&report, "memory_mib"), ["0:0=4000"]);
        assert_eq!(device(&report, "0:1")["free"], true);
    });
}

#[test]
fn another_users_record_counts_for_nothing_and_a_users_bundle_leads_to_no_special_file() {
    sandboxed(Sandbox::plain().needs(Part::Tools), || {
        Node::default().with_gpus(2).install();
        let as_user = "setpriv --reuid 4321 --regid 4321 --clear-groups";
        sh(&format!(
            "mkdir -p /srv/b; mkfifo /srv/special; ln -s /srv/special /srv/b/config.json
             {as_user} bash -c 'exec -a conmon bash -c \"sleep 3600; :\" -n posing -b /srv/b' >/dev/null 2>&1 &"
        ))
        .ok();
        let users = || sh("pgrep -u 4321 -x sleep");
        eventually("it runs", || users().succeeded());
        for (pid, minor) in [(users().ok(), 2), (host_process().to_string(), 3)] {
            let started = sh(&format!("cut -d' ' -f22 /proc/{pid}/stat")).ok();
            let path = format!("/dev/shm/gpukit-grant-{pid}-{started}");
            let nodes = json!({"gpus": [minor], "capabilities": []});
            let record =
                json!({"format": 1, "scope": "named", "nodes": nodes, "is_reservation": false});
            write(&path, record.to_string());
            sh(&format!("chown 4321 {path}")).ok();
        }
        let report = sh("strace -f -y -o /run/trace -e trace=open,openat gpukit ps --json").json();
        assert_eq!(holders(&report, "name"), ["0=posing"]);
        assert!(!read("/run/trace").contains("</srv/special>"));
    });
}

#[test]
fn a_container_holds_what_it_named_whatever_else_is_cordoned_or_mounted() {
    sandboxed(Sandbox::plain().podman(), || {
        let node = Node::default()
            .with_gpus(2)
            .with(|node| node.modify_device_files = false)
            .install();
        let as_user =
            || sh("setpriv --reuid 4321 --regid 4321 --clear-groups gpukit ps --json").json();
        let without_record = |indices: &[usize], request: &str| {
            let bundle = Bundle::new(&Image::debian()).runtime("runc").gpus(request);
            let gpus = indices.iter().map(|index| &node.gpus[*index]);
            gpus.fold(bundle, |bundle, gpu| {
                bundle.device(&gpu.node(), 195, gpu.minor)
            })
        };
        let held = |report: Value| holders(&report, "kind");

        // It has every GPU that is in use, and still was not given `all`.
        let first = without_record(&[0], "void");
        let running = first.start();
        sh("gpukit cordon 1").ok();
        assert_eq!(held(ps()), ["0=container"]);
        sh("gpukit uncordon 1").ok();
        drop(running);

        // Only its environment says so, which a user cannot read.
        let both = without_record(&[0, 1], "0,1");
        let running = both.start();
        assert_eq!(held(ps()), ["0=container", "1=container"]);
        assert_eq!(held(as_user()), ["0=container", "1=container"]);
        drop(running);

        // A user sees a mounted node without any record, as with LXC.
        let lxc = without_record(&[], "void").bind(node.gpus[1].node(), "/dev/nvidia3", &[]);
        let running = lxc.start();
        assert_eq!(held(as_user()), ["1=container"]);
        drop(running);

        // NVIDIA's hook mounts the nodes too, but they do not show whether it was asked for `all`.
        let by_hook = (node.gpus.iter()).fold(without_record(&[], "0,1"), |bundle, gpu| {
            bundle.bind(gpu.node(), &gpu.node(), &[])
        });
        let by_hook = by_hook.bind("/usr/lib64/libcuda.so.1", "/opt/libcuda.so.1", &[]);
        let running = by_hook.start();
        assert_has(&as_user()["warnings"].to_string(), &["only root can see"]);
        assert_eq!(held(ps()), held(as_user()));
        assert_eq!(as_user()["warnings"], json!([]));
        drop(running);

        sh(GENERATE).ok();
        Engine::Podman.start();
        sh(&format!("podman run -d --runtime runc -v /dev:/dev --device nvidia.com/gpu=1 {BUSYBOX} sleep 3600")).ok();
        assert_eq!(held(ps()), ["1=container"]);
    });
}
