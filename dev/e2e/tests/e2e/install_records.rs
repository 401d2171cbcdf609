//! What an install remembers and finds out about the files that it edits.

use std::path::Path;

use gpukit_e2e::*;

use crate::common::assert_has;
use crate::install_fixture::*;

const JOURNAL: &str = "/usr/local/nvidia/.gpukit/journal.json";

#[test]
fn a_damaged_journal_stops_an_install_until_it_is_reset() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        write(DAEMON_JSON, "{}");
        call("new", "gpukit install --no-runtime-config").ok();
        let whole = read(JOURNAL);
        for damaged in ["", "{}", &whole[..whole.len() / 2]] {
            write(JOURNAL, damaged);
            for line in [
                "gpukit install",
                "gpukit uninstall",
                "nvidia-toolkit -n --restart-mode=none",
            ] {
                call("new", line).fails(&[JOURNAL, "is damaged", "--reset"]);
            }
            for line in ["gpukit status", "gpukit doctor"] {
                assert_has(&call("new", line).stdout, &[JOURNAL, "--reset"]);
            }
            call("new", "gpukit install --reset --dry-run").ok();
            assert_eq!([read(DAEMON_JSON), read(JOURNAL)], ["{}", damaged]);
        }
        call("new", "gpukit install --reset --no-runtime-config").ok();
        assert!(Path::new(&format!("{JOURNAL}.damaged")).exists());
        assert_has(
            &call("new", "gpukit install").ok(),
            &["--no-runtime-config"],
        );

        write(JOURNAL, r#"{"format": "2"}"#);
        call("new", "gpukit install --reset").fails(&["newer release"]);
    });
}

#[test]
fn an_import_with_the_main_files_name_has_its_own_undo_record() {
    sandboxed(Sandbox::plain(), || {
        unpack_releases();
        let import = "/etc/containerd/site/config.toml";
        let cri = "[plugins.'io.containerd.grpc.v1.cri'.containerd]\n";
        let texts = [
            format!("version = 2\n{cri}default_runtime_name = 'first'\n"),
            format!("version = 2\n{cri}default_runtime_name = 'second'\n"),
        ];
        let imports = format!("imports = ['{import}']\n");
        for has_places in [true, false] {
            write(CONTAINERD_CONFIG, &texts[0]);
            call("new", "gpukit install --set-as-default").ok();
            if !has_places {
                sh(&format!("sed -i '/\"place\"/d' {JOURNAL}")).ok();
            }
            write(import, &texts[1]);
            write(
                CONTAINERD_CONFIG,
                imports.clone() + &read(CONTAINERD_CONFIG),
            );
            call("new", "gpukit install").ok();
            assert_has(&read(import), &[TOOLKIT]);

            call("new", "gpukit uninstall").ok();
            assert_eq!(read(CONTAINERD_CONFIG), imports.clone() + &texts[0]);
            assert_eq!(read(import), texts[1]);
        }
    });
}

#[test]
fn a_file_that_k0s_imports_gets_the_version_of_its_containerd() {
    for (suite, version) in [(Part::Forky, 3), (Part::Trixie, 2)] {
        sandboxed(Sandbox::plain().suite(suite), || {
            unpack_releases();
            Engine::Containerd.start();
            let (main, file) = (
                "/etc/k0s/containerd.toml",
                "/etc/k0s/containerd.d/nvidia.toml",
            );
            let install = |config: &str, socket: &str| {
                let line = format!(
                    "RUNTIME=containerd CONTAINERD_CONFIG={config} CONTAINERD_SOCKET={socket} \
                     nvidia-toolkit -n --restart-mode=none"
                );
                call("new", &line)
            };
            // Only the running engine can tell.
            install("/srv/engine/config.toml", "/run/containerd/containerd.sock").ok();
            assert_eq!(toml("/srv/engine/config.toml")["version"], version);
            call("new", "gpukit uninstall --no-restart").ok();

            write(
                main,
                format!("version = {version}\nimports = ['/etc/k0s/containerd.d/*.toml']\n"),
            );
            install(file, "/run/k0s/containerd.sock").ok();
            assert_eq!(toml(file)["version"], version);
            assert_has(&read(file), &[TOOLKIT]);
            assert_eq!(
                read(file).contains("io.containerd.grpc.v1.cri"),
                version == 2
            );
            assert_has(
                &sh(&format!("containerd -c {main} config dump")).ok(),
                &[TOOLKIT],
            );

            if version == 3 {
                write(file, "version = 2\n");
                install(file, "/run/k0s/containerd.sock")
                    .fails(&["k0s starts only with version 3"]);
            }
        });
    }
}
