//! `nvidia-container-cli`, called as enroot, LXC, Apptainer and gVisor call it.

use gpukit_e2e::*;

const CUDA: &str = "libcuda.so.1";
const NVML: &str = "libnvidia-ml.so.1";

fn cli(arguments: &str) -> Outcome {
    sh(&format!("nvidia-container-cli {arguments}"))
}

/// Makes a container by hand as an unprivileged user, with the CLI run before the root is switched.
pub(crate) fn unprivileged(arguments: &str, command: &str) -> Outcome {
    let bundle = Bundle::new(&Image::debian());
    let (root, script) = (bundle.rootfs(), bundle.directory().join("start"));
    let root = root.display();
    write(
        &script,
        format!(
            "mount --bind {root} {root}; mkdir -p {root}/dev {root}/proc
             mount -t tmpfs tmpfs {root}/dev; mount --rbind /proc {root}/proc
             nvidia-container-cli {arguments} {root}
             exec chroot {root} {command}"
        ),
    );
    sh(&format!(
        "chown -Rh 1000:1000 {root}
         setpriv --reuid 1000 --regid 1000 --clear-groups unshare -rm sh -e {}",
        script.display()
    ))
}

#[test]
fn configure_serves_a_user_namespace_as_enroot_and_lxc_ask() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().install();
        let probe = format!("{PROBE} {CUDA} {NVML}");
        let enroot = "--user configure --no-cgroups --ldconfig=@/sbin/ldconfig";
        let all = "--compute --compat32 --display --graphics --utility --video";
        let report = unprivileged(
            &format!("{enroot} --device=0,3 --compute {all} '--require=cuda>=12'"),
            &probe,
        )
        .report();
        assert_eq!(report.gpu_minors(), [1, 2]);
        assert!(report.loads(CUDA) && report.loads(NVML) && report.opens("/dev/nvidia-modeset"));
        assert_eq!(report.stderr, "");

        let lxc = "--debug=/dev/shm/log --user --ldcache=/etc/ld.so.cache --root=/ configure";
        let report = unprivileged(&format!("{lxc} --no-cgroups --utility"), &probe).report();
        assert!(report.gpu_minors().is_empty() && report.opens("/dev/nvidiactl"));
        assert!(!report.loads(CUDA) && report.loads(NVML));
        assert!(read("/dev/shm/log").contains("nvidia-smi"));

        let report = unprivileged("-u1000:1000 configure -cd1 --dev 2 --no-devb", &probe).report();
        assert!(report.nodes.is_empty() && report.loads(CUDA));

        let listed = unprivileged("-u configure -d 4", "ls /proc/driver/nvidia/gpus").ok();
        assert_eq!(listed, node.gpus[4].bus_id);
        unprivileged(&format!("{enroot} -d0 -r 'arch>=99'"), "true")
            .fails(&["requirement error: unsatisfied condition: arch>=99"]);
    });
}

#[test]
fn configure_enters_the_container_of_a_pid_and_opens_its_cgroup() {
    sandboxed(Sandbox::plain(), || {
        let _node = Node::default().install();
        let configured = |flags: &str| {
            let bundle = Bundle::new(&Image::debian()).runtime("runc");
            let script = format!(
                "/usr/bin/nvidia-container-cli --load-kmods configure --ldconfig=@/sbin/ldconfig \
                 --utility --compute --pid=$(/usr/bin/sed 's/.*\"pid\":\\([0-9]*\\).*/\\1/') {flags} {}",
                bundle.rootfs().display()
            );
            bundle.hook("prestart", &["/bin/sh", "-c", &script])
        };
        let report = configured("--device=7 --mig-monitor=all").probe(&[CUDA]);
        assert_eq!(report.gpu_minors(), [5]);
        assert!(report.loads(CUDA) && report.opens("/dev/nvidia-caps/nvidia-cap2"));
        let report = configured("--device=7 --no-cgroups").probe(&[]);
        assert_eq!(report.nodes["/dev/nvidia5"], Access::Denied);

        sh("mkdir -p /run/nvidia-persistenced").ok();
        let _socket = std::os::unix::net::UnixListener::bind("/run/nvidia-persistenced/socket");
        let optional = "ls -d /lib/firmware/nvidia /run/nvidia-persistenced/socket | wc -l";
        assert_eq!(configured("").sh(optional).ok(), "2");
        let without = configured("--no-gsp-firmware --no-persistenced");
        assert_eq!(without.sh(optional).ok(), "0");

        let mounts = read("/proc/self/mountinfo");
        symlink("/", "/srv/root");
        for (arguments, word) in [
            ("configure -u /", "invalid rootfs"),
            ("configure -u rootfs", "invalid rootfs"),
            ("configure -u --no-cgroups /srv/root", "the host's"),
            ("configure --mig-config=0 /srv", "--mig-config=all"),
            (
                "configure --cuda-compat-mode=hook /srv",
                "--cuda-compat-mode",
            ),
            ("configure --pid=4000000 /srv", "/proc/4000000"),
            ("configure --unknown /srv", "--unknown"),
            ("", "Usage"),
        ] {
            let outcome = cli(arguments);
            outcome.fails(&[word]);
            assert_eq!(outcome.code, Some(1));
        }
        assert_eq!(read("/proc/self/mountinfo"), mounts);
    });
}

#[test]
fn info_and_list_print_what_programs_parse() {
    sandboxed(Sandbox::plain(), || {
        let node = Node::default().with_gpus(2).with(|node| {
            node.driver.compat32 = true;
            node.modules.clear();
            node.device_nodes = false;
        });
        let node = node.install();
        cli("info").fails(&["To fix"]);
        assert!(node.modprobe_calls().is_empty());

        let (info, gpu) = (cli("--load-kmods info").ok(), &node.gpus[0]);
        sh("test -c /dev/nvidiactl -a -c /dev/nvidia2").ok();
        let (name, uuid, bus) = (&gpu.name, &gpu.uuid, format!("0000{}", gpu.bus_id));
        let expected = format!(
            "NVRM version:   570.124.06\nCUDA version:   12.8\n\n\
             Device Index:   0\nDevice Minor:   2\nModel:          {name}\nBrand:          Nvidia\n\
             GPU UUID:       {uuid}\nBus Location:   {bus}\nArchitecture:   8.0\n\n\
             Device Index:   1\n"
        );
        assert!(info.starts_with(&expected), "{info}");
        let expected = format!(
            "NVRM version,CUDA version\n570.124.06,12.8\n\n\
             Device Index,Device Minor,Model,Brand,GPU UUID,Bus Location,Architecture\n\
             0,2,{name},Nvidia,{uuid},{bus},8.0\n1,3,"
        );
        let csv = cli("info --csv").ok();
        assert!(csv.starts_with(&expected), "{csv}");
        assert!(cli("--version").ok().starts_with("cli-version: "));

        let paths = [
            "/dev/nvidiactl",
            "/dev/nvidia2",
            "/dev/nvidia3",
            "/usr/bin/nvidia-smi",
            "/usr/lib64/libcuda.so.570.124.06",
            "/usr/lib/libcuda.so.570.124.06",
            "/gsp_ga10x.bin",
        ];
        let channels = "/dev/nvidia-caps-imex-channels";
        sh(&format!(
            "mkdir -p {channels}; mknod {channels}/channel7 c 234 7"
        ))
        .ok();
        assert!(cli("list --imex-channel=7").ok().contains("/channel7\n"));
        for (flags, expected) in [
            ("", "1111111"),
            ("--imex-channel=7", "1111111"),
            ("--device=1", "1010000"),
            ("--binaries --ipcs --libraries", "0001100"),
            ("-l --compat32", "0000110"),
            ("--firmwares", "0000001"),
        ] {
            let listed = cli(&format!("list {flags}")).ok();
            let has = |path| listed.lines().any(|line| line.ends_with(path));
            let found = paths.map(|path| if has(path) { "1" } else { "0" });
            assert_eq!(found.concat(), expected, "{flags}:\n{listed}");
            assert!(
                listed
                    .lines()
                    .all(|line| std::path::Path::new(line).exists())
            );
        }
    });
}
