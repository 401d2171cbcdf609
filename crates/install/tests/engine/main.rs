//! The engine editors, on scratch directories.
#![allow(clippy::unwrap_used)]

mod containerd;
mod crio;
mod docker;
mod properties;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use gpukit_install::engine::{Engine, Handler, Kind, Plan, Replaced, Request};
use tempfile::TempDir;

/// An engine whose files are in a scratch directory. In file texts `CRI2` and `CRI3` stand for the
/// CRI section of that version, and `DIR` for the directory.
struct Fixture {
    directory: TempDir,
    engine: Engine,
    undo: Replaced,
}

type Files = BTreeMap<String, String>;

fn request(default: bool) -> Request {
    Request {
        handlers: vec![Handler {
            name: "nvidia".into(),
            program: "/opt/gpu".into(),
        }],
        default: default.then(|| "nvidia".into()),
        ..Request::default()
    }
}

impl Fixture {
    fn new(kind: Kind, files: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut engine = Engine::new(kind);
        let usual = engine.config.parent().unwrap().to_owned();
        let moved = |path: &Path| directory.path().join(path.strip_prefix(&usual).unwrap());
        engine.drop_in = engine.drop_in.as_deref().map(moved);
        engine.config = moved(&engine.config);

        let fixture = Self {
            directory,
            engine,
            undo: Replaced::default(),
        };
        for (name, text) in files {
            fixture.write(name, text);
        }
        fixture
    }

    fn abbreviations(&self) -> [(&'static str, &str); 3] {
        [
            ("CRI2", r#"plugins."io.containerd.grpc.v1.cri""#),
            ("CRI3", r#"plugins."io.containerd.cri.v1.runtime""#),
            ("DIR", self.directory.path().to_str().unwrap()),
        ]
    }

    fn abbreviate(&self, text: &str) -> String {
        self.abbreviations()
            .iter()
            .fold(text.to_owned(), |text, (short, long)| {
                text.replace(long, short)
            })
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let text = self
            .abbreviations()
            .iter()
            .fold(text.to_owned(), |text, (short, long)| {
                text.replace(short, long)
            });
        fs::write(path, text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        self.files().remove(name).unwrap()
    }

    fn files(&self) -> Files {
        let paths = glob::glob(&format!("{}/**/*", self.directory.path().display())).unwrap();
        let file = |path: &Path| {
            let name = path
                .strip_prefix(&self.directory)
                .unwrap()
                .display()
                .to_string();
            Some((name, self.abbreviate(&fs::read_to_string(path).ok()?)))
        };
        paths.filter_map(|path| file(&path.unwrap())).collect()
    }

    /// Also checks that a second run has nothing to do, with the stored record and without it.
    fn configure(&mut self, request: &Request) -> Plan {
        let plan = self.engine.configure(request, &self.undo).unwrap();
        plan.apply().unwrap();
        self.undo = serde_json::from_str(&serde_json::to_string(&plan.undo).unwrap()).unwrap();
        let again = self.engine.configure(request, &self.undo).unwrap();
        assert_eq!((again.diff(), &again.undo), (String::new(), &self.undo));
        assert_eq!(
            self.engine
                .configure(request, &Replaced::default())
                .unwrap()
                .diff(),
            ""
        );
        plan
    }

    fn revert(&mut self, request: &Request) {
        self.engine
            .revert(request, &self.undo)
            .unwrap()
            .apply()
            .unwrap();
        assert_eq!(self.engine.revert(request, &self.undo).unwrap().diff(), "");
        self.undo = Replaced::default();
    }

    /// Configures, expects these files to have changed and no other, and reverts to the old bytes.
    fn round_trip(&mut self, request: &Request, changed: &[(&str, &str)]) -> Plan {
        let before = self.files();
        let plan = self.configure(request);
        let mut expected = before.clone();
        expected.extend(files(changed));
        assert_eq!(self.files(), expected);
        self.revert(request);
        assert_eq!(self.files(), before);
        plan
    }

    /// The error that configuring gives.
    fn refusal(&self) -> String {
        self.abbreviate(
            &self
                .engine
                .configure(&request(true), &self.undo)
                .unwrap_err()
                .cause,
        )
    }

    fn low_level_runtimes(&self) -> Vec<String> {
        self.engine.inspect(&self.undo).unwrap().low_level_runtimes
    }
}

fn files(list: &[(&str, &str)]) -> Files {
    list.iter()
        .map(|(name, text)| (name.to_string(), text.to_string()))
        .collect()
}
