//! Holds the README and the manual to the product.

use std::path::{Path, PathBuf};

use gpukit_dist::{Arch, VERSION};
use gpukit_e2e::*;

use crate::common::assert_has;
use crate::install_fixture::DAEMON_JSON;
use crate::packages_fixture::Manager;

fn readme() -> PathBuf {
    repository().join("README.md")
}

fn manual() -> Vec<PathBuf> {
    let files = repository().join("docs").read_dir().unwrap();
    let files = files.map(|file| file.unwrap().path());
    files
        .filter(|file| file.extension() == Some("md".as_ref()))
        .collect()
}

/// The lines of the page's shell blocks, block by block.
fn blocks(page: &Path) -> Vec<Vec<String>> {
    let text = read(page);
    let fenced = text.split("```").skip(1).step_by(2);
    let lines = |block: &str| block.lines().map(String::from).collect();
    fenced
        .filter_map(|block| block.strip_prefix("sh\n"))
        .map(lines)
        .collect()
}

/// The text outside blocks.
fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

fn anchors(page: &Path) -> Vec<String> {
    let anchor = |title: &str| {
        let mut anchor = title
            .trim_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        anchor
    };
    prose(page)
        .lines()
        .filter(|line| line.starts_with('#'))
        .map(anchor)
        .collect()
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    for page in manual().into_iter().chain([readme()]) {
        let text = prose(&page);
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                _ => page.parent().unwrap().join(file),
            };
            let has_anchor = || anchor.is_empty() || anchors(&target).contains(&anchor.into());
            assert!(target.exists() && has_anchor(), "{page:?}: {link}");
        }
    }
    for page in manual() {
        let name = page.file_name().unwrap().display();
        assert_has(&read(readme()), &[&format!("(docs/{name})")]);
    }
}

#[test]
fn every_command_and_flag_that_the_manual_names_exists() {
    sandboxed(Sandbox::plain(), || {
        let mut checked = 0;
        for page in manual().into_iter().chain([readme()]) {
            let spans = prose(&page);
            let spans = spans.split('`').skip(1).step_by(2).map(String::from);
            for line in spans.chain(blocks(&page).concat()) {
                let line = line.split(['#', '|', ';', '&']).next().unwrap();
                let words = line
                    .split([' ', '\n', '[', ']'])
                    .filter(|word| !["", "sudo"].contains(word));
                let words: Vec<_> = words.collect();
                let [program, rest @ ..] = &words[..] else {
                    continue;
                };
                let program = program.trim_start_matches("target/release/");
                // `nvidia-ctk hook` parses its own flags, and `gpukit does` starts a message.
                let is_exempt = matches!(rest, ["hook" | "does", ..]);
                if !["gpukit", "nvidia-ctk"].contains(&program) || is_exempt {
                    continue;
                }
                let mut command = program.to_owned();
                let mut help = sh(&format!("{command} --help")).ok();
                for word in rest {
                    if word.starts_with("--") {
                        let flag = word.split('=').next().unwrap();
                        assert!(help.contains(flag), "{page:?}: {line}");
                    } else if help.contains("Commands:")
                        && word.chars().all(|c| c.is_ascii_lowercase() || c == '-')
                        && !word.starts_with('-')
                    {
                        command = format!("{command} {word}");
                        help = sh(&format!("{command} --help")).ok();
                    }
                }
                checked += 1;
            }
        }
        assert!(checked > 50, "{checked}");
    });
}

/// Runs the page's block that starts with `build`, whose result `provide` stands in for.
fn follow(page: &str, build: &str, provide: impl FnOnce()) {
    sandboxed(Sandbox::plain().suite(Part::Forky).clean_root(), || {
        let node = Node::default().with(|node| node.modify_device_files = false);
        let _node = node.install();
        provide();
        let image = Engine::Docker.start().load(&Image::debian(), &[]);
        sh(&format!("docker tag {image} ubuntu")).ok();
        write("/etc/apt/apt.conf.d/yes", "APT::Get::Assume-Yes true;\n");
        write_program("/usr/local/bin/sudo", "#!/bin/sh\nexec \"$@\"\n");
        let before = read(DAEMON_JSON);
        sh("docker run -d --rm --name job --network none localhost/busybox:test sleep 600").ok();
        let job = || sh("docker inspect -f '{{.State.Pid}} {{.State.Running}}' job").ok();
        let running = job();

        let blocks = blocks(&repository().join(page));
        let block = blocks
            .iter()
            .find(|block| block[0].starts_with(build))
            .unwrap();
        let typed = |line: &String| {
            let outcome = sh(&format!("cd /srv; rm -f /usr/local/bin/podman; {line}"));
            if !line.contains("doctor") {
                return outcome.ok();
            }
            // The job holds back the restart that this one route needs.
            let words = [
                "fail  routes",
                "--gpus until it is restarted",
                "ok    smoke",
                " 1 fail",
            ];
            assert_has(&outcome.stdout, &words);
            outcome.stdout
        };
        let output: String = block[1..].iter().map(typed).collect();
        assert!(
            output.contains("nvidia-smi") && output.contains("(simulated)"),
            "{output}"
        );

        assert!(
            !Path::new("/usr/bin/gpukit").exists() && !Path::new("/usr/local/bin/gpukit").exists()
        );
        assert_eq!((read(DAEMON_JSON), job()), (before, running));
        Engine::Docker.probe(&[], &image, &[]);
    });
}

#[test]
fn the_readmes_commands_install_from_a_build_and_go_back() {
    follow("README.md", "cargo build --release --locked", || {
        let built = build_product().display();
        sh(&format!("mkdir -p /srv/target/release; cp '{built}/gpukit' '{built}/gpukit-runtime' /srv/target/release")).ok();
    });
}

#[test]
fn the_manuals_commands_replace_nvidias_packages_and_go_back() {
    follow("docs/migration.md", "cargo xtask dist", || {
        Manager::Apt.set_up();
        Manager::Apt.run("install nvidia-container-toolkit");
        let deb = Manager::Apt.pack(VERSION);
        let name = deb
            .rsplit('/')
            .next()
            .unwrap()
            .replace(Arch::HOST.name(), "amd64");
        sh(&format!(
            "mkdir -p /srv/target/dist; mv {deb} /srv/target/dist/{name}"
        ))
        .ok();
    });
}
