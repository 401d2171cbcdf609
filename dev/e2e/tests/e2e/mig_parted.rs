//! `nvidia-mig-parted`.

use std::process::Command;

use gpukit_e2e::*;

use crate::common::{asking, assert_has};
use crate::mig::{h100s, layouts, times};

const FILE: &str = "/run/layouts.yaml";
const LAYOUTS: &str = r#"version: v1
mig-configs:
  whole:
    - devices: all
      mig-enabled: false
  mine:
    - devices: [0]
      mig-enabled: false
    - devices: [1]
      device-filter: ["0x233010DE", "0x233110DE"]
      mig-enabled: true
      mig-devices: {"1g.10gb": 2, "1g.10gb+me": 1, "3g.40gb": 1}
    - devices: all
      device-filter: "0x20B710DE"
      mig-enabled: true
      mig-devices: {"2g.12gb": 2}
  too-much:
    - devices: all
      mig-enabled: true
      mig-devices: {"1g.10gb": 8}
"#;

fn parted(arguments: &str) -> Outcome {
    sh(&format!("nvidia-mig-parted {arguments}"))
}

fn install() -> Simulation {
    symlink("gpukit", "/usr/bin/nvidia-mig-parted");
    write(FILE, LAYOUTS);
    h100s(3).with(|node| node.gpus[2] = Gpu::a30(2)).install()
}

#[test]
fn it_applies_asserts_exports_and_restores() {
    sandboxed(Sandbox::plain(), || {
        let node = install();
        let mine = [
            "off",
            "1g.10gb 1g.10gb 1g.10gb+me 3g.40gb",
            &times(2, "2g.12gb"),
        ];
        parted(&format!("assert -f {FILE} -c whole")).ok();
        parted(&format!("assert -f {FILE} -c too-much --valid-config")).ok();
        let differs = parted(&format!("assert -f {FILE} -c mine"));
        differs.fails(&["GPU 1 needs this"]);
        assert_eq!(
            (differs.code, parted("apply --nonsense").code),
            (Some(1), Some(1))
        );
        parted(&format!("apply -f {FILE}")).fails(&["3 configs", "mine"]);
        parted(&format!("apply -f {FILE} -c too-much")).fails(&["GPU 0"]);
        assert_eq!(node.changes(), 0);

        parted(&format!("apply -f {FILE} -c mine --mode-only --skip-reset")).ok();
        assert_eq!(layouts(), ["off", "", "off"]);
        sh(&format!(
            "MIG_PARTED_SELECTED_CONFIG=mine nvidia-mig-parted apply -f - <{FILE}"
        ))
        .ok();
        assert_eq!(layouts(), mine);
        parted(&format!("assert -f {FILE} -c mine")).ok();

        let exported = ["yaml", "json"].map(|format| parted(&format!("export -o {format}")).ok());
        parted("checkpoint -f /run/checkpoint.json").ok();
        let devices = sh("gpukit mig | grep MIG-").ok();
        for text in exported {
            parted(&format!("apply -f {FILE} -c whole")).ok();
            Outcome::with_input(
                Command::new("nvidia-mig-parted").args(["apply", "-f", "-"]),
                &text,
            )
            .ok();
            assert_eq!(layouts(), mine);
        }
        parted("generate-config -f /run/generated.yaml").ok();
        parted("apply -f /run/generated.yaml -c all-balanced").ok();
        parted(&format!("apply -f {FILE} -c whole")).ok();
        parted("restore -f /run/checkpoint.json").ok();
        assert_eq!(sh("gpukit mig | grep MIG-").ok(), devices);
    });
}

#[test]
fn its_hooks_run_only_around_work_that_can_be_done() {
    sandboxed(Sandbox::plain(), || {
        let _node = install();
        let hook = |stage| {
            format!(
                "  {stage}:\n  - {{command: /bin/sh, args: [-c, 'echo {stage} $MIG_PARTED_SELECTED_CONFIG >>/run/log']}}\n"
            )
        };
        let hooks = [
            "apply-start",
            "pre-apply-mode",
            "pre-apply-config",
            "apply-exit",
        ]
        .map(hook);
        write(
            "/run/hooks.yaml",
            format!("version: v1\nhooks:\n{}", hooks.concat()),
        );
        let apply = |name| {
            write("/run/log", "");
            (
                parted(&format!("apply -f {FILE} -k /run/hooks.yaml -c {name}")),
                read("/run/log"),
            )
        };
        assert_eq!(
            apply("too-much").1,
            "apply-start too-much\napply-exit too-much\n"
        );
        assert_eq!(
            apply("mine").1,
            "apply-start mine\npre-apply-mode mine\npre-apply-config mine\napply-exit mine\n"
        );
        let bundle = asking("1:0");
        let _running = bundle.start();
        let (outcome, log) = apply("whole");
        outcome.fails(&["GPU 1:0"]);
        assert_has(&log, &["apply-exit whole"]);
    });
}

#[test]
fn a_mistake_in_its_file_is_named_with_its_line() {
    sandboxed(Sandbox::plain(), || {
        let _node = install();
        write(FILE, format!("\u{feff}{}", LAYOUTS.replace('\n', "\r\n")));
        parted(&format!("assert -f {FILE} -c whole")).ok();
        for (old, new, words) in [
            ("version: v1", "version: v2", ["line 1", "v1"]),
            ("devices: [0]", "device: [0]", ["line 7", "devices"]),
            (
                "devices: [1]",
                "devices: some",
                ["line", "neither all nor a list"],
            ),
            ("\"3g.40gb\"", "\"3g40gb\"", ["line 12", "3g40gb"]),
            ("0x20B710DE", "A30", ["line", "A30"]),
        ] {
            write(FILE, LAYOUTS.replace(old, new));
            assert_has(
                &parted(&format!("apply -f {FILE} -c whole")).fails(&words),
                &[FILE, "To fix"],
            );
        }
    });
}
