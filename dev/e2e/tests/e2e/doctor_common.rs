//! What the tests of `gpukit doctor` share.

use gpukit_e2e::*;

/// With this variable set, the tests write their snapshots instead of comparing with them.
const UPDATE_VARIABLE: &str = "GPUKIT_E2E_UPDATE";

/// A sandbox without the engines that this machine or the test bed happens to have.
#[track_caller]
pub(crate) fn without_engines(sandbox: Sandbox, body: impl FnOnce()) {
    sandboxed(sandbox, || {
        sh(
            "rm -rf /etc/docker /etc/containerd /etc/crio /var/lib/kubelet /var/lib/rancher
            for name in dockerd crio podman; do
                rm -f /usr/local/bin/$name /usr/bin/$name /usr/sbin/$name
            done",
        )
        .ok();
        body();
    });
}

pub(crate) fn doctor() -> Outcome {
    run("gpukit", &["doctor"])
}

/// Asserts that no check warns or fails, and returns the output.
#[track_caller]
pub(crate) fn no_alarm(outcome: &Outcome) -> String {
    let text = outcome.ok();
    assert!(text.contains(" 0 warn, 0 fail,"), "{text}");
    text
}

/// Runs doctor in a container that has no driver and no config of its own, and the node at /host.
pub(crate) fn from_a_container() -> impl Fn(&[&str]) -> Outcome {
    let unwinder = format!("/usr/lib/{TRIPLET}/libgcc_s.so.1");
    let bundle = Bundle::new(&Image::distroless())
        .runtime("runc")
        .node_proc()
        .bind("/sys", "/sys", &[])
        .bind("/", "/host", &["ro"])
        .bind("/usr/bin/gpukit", "/usr/bin/gpukit", &["ro"])
        .bind(&unwinder, &unwinder, &["ro"]);
    move |flags| bundle.run(&[&["gpukit", "doctor"], flags].concat())
}

/// What doctor printed for one fault after another.
pub(crate) struct Transcript {
    sound: String,
    text: String,
}

impl Transcript {
    /// Starts from the node as it is, which must be sound.
    #[track_caller]
    pub(crate) fn begin() -> Self {
        Self {
            sound: no_alarm(&doctor()),
            text: String::new(),
        }
    }

    pub(crate) fn whole(&mut self, title: &str, outcome: &Outcome) {
        self.add(title, outcome, |_| true);
    }

    /// Notes the lines that the sound node did not have.
    pub(crate) fn note(&mut self, title: &str, outcome: &Outcome) {
        let sound = self.sound.clone();
        self.add(title, outcome, |line| {
            let is_summary = line.starts_with(|first: char| first.is_ascii_digit());
            !is_summary && !sound.lines().any(|usual| usual == line)
        });
    }

    pub(crate) fn see(&mut self, title: &str) {
        self.note(title, &doctor());
    }

    /// Notes a fault, runs the first command in its remedy, and asserts that the node is in order.
    #[track_caller]
    pub(crate) fn see_and_follow(&mut self, title: &str) {
        let outcome = doctor();
        self.note(title, &outcome);
        let command = outcome
            .stdout
            .split('`')
            .find_map(|part| part.strip_prefix("sudo "));
        sh(command.unwrap_or_else(|| panic!("no command in {}", outcome.stdout))).ok();
        no_alarm(&doctor());
    }

    fn add(&mut self, title: &str, outcome: &Outcome, keep: impl Fn(&str) -> bool) {
        assert_eq!(outcome.stderr, "", "{title}");
        self.text += &format!("# {title} (exit {})\n", outcome.code.unwrap());
        for line in outcome.stdout.lines().filter(|line| keep(line)) {
            self.text += &format!("{line}\n");
        }
        self.text += "\n";
    }

    #[track_caller]
    pub(crate) fn matches(self, name: &str) {
        let path = repository().join(format!("dev/e2e/tests/e2e/snapshots/{name}.txt"));
        let release = sh("uname -r").ok();
        let text = (self.text.replace(&release, "KERNEL")).replace(
            &format!("gpukit {} ", env!("CARGO_PKG_VERSION")),
            "gpukit VERSION ",
        );
        if std::env::var_os(UPDATE_VARIABLE).is_some() {
            write(&path, &text);
        }
        let actual = scratch("snapshot").join(name);
        write(&actual, text);
        run(
            "diff",
            &["-u", path.to_str().unwrap(), actual.to_str().unwrap()],
        )
        .ok();
    }
}
