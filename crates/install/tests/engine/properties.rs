//! For any config: a second run changes nothing, the administrator's values stay, and a revert
//! gives back the same bytes.

use gpukit_edit::toml;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::Value;

use super::*;

const JSON: [&str; 9] = [
    r#""debug" : true"#,
    r#""n":18446744073709551616.50"#,
    r#""labels":["{", "\"\u00e9"]"#,
    r#""default-runtime": "cr\u0075n""#,
    r#""runtimes":null"#,
    r#""runtimes": { "crun": {"path": "/c"} }"#,
    r#""runtimes":{"nvidia":{"path":"/old","runtimeArgs":["-d"]}}"#,
    r#""features":{ }"#,
    r#""features":{"cdi":false,"buildkit":true}"#,
];

const CONTAINERD: [&str; 12] = [
    "# note",
    "",
    "[plugins]",
    "[CRI]\n\tenable_cdi=false # no",
    "[CRI]\ncontainerd = { snapshotter = 'native', runtimes = {} }",
    "[CRI]\ncontainerd.runtimes.runc.options.SystemdCgroup = true",
    "  [ CRI . 'containerd' ]",
    "[CRI.containerd]\ndefault_runtime_name = 'crun'",
    "[CRI.containerd.runtimes]",
    "[CRI.containerd.runtimes.\"crun\"]\nruntime_type = 'io.containerd.runc.v2'\noptions = { BinaryName = '/c' }",
    "[CRI.containerd.runtimes.nvidia.options]\nBinaryName = '/old'",
    "[metrics]\nsize = 9_223_372_036_854_775_807",
];

fn any_request() -> impl Strategy<Value = Request> {
    any::<[bool; 4]>().prop_map(|[default, enable_cdi, second, annotated]| {
        let mut request = Request {
            enable_cdi,
            ..request(default)
        };
        request.handlers.extend(second.then(|| Handler {
            name: "nvidia.cdi".into(),
            program: "/opt/\"cdi\"".into(),
        }));
        request
            .container_annotations
            .extend(annotated.then(|| "cdi.k8s.io/*".into()));
        request
    })
}

fn saved(text: &str, windows: bool) -> String {
    if windows {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
    } else {
        text.to_owned()
    }
}

/// Whether `after` has each value of `before`, but for those that we are asked to set.
fn keeps(before: &Value, after: &Value) -> bool {
    let asked = |name: &str, value: &Value| {
        name.starts_with("default") || name.ends_with("cdi") || value == "/old"
    };
    match before.as_object() {
        Some(table) => table
            .iter()
            .all(|(name, value)| asked(name, value) || keeps(value, &after[name])),
        None => before.is_null() || before == after,
    }
}

fn check(mut fixture: Fixture, name: &str, requests: &[Request], parse: fn(&str) -> Value) {
    let before = fixture.files();
    let mut all = request(false);
    for request in requests {
        fixture.configure(request);
        assert!(keeps(&parse(&before[name]), &parse(&fixture.read(name))));
        let state = fixture.engine.inspect(&fixture.undo).unwrap();
        assert_eq!(state.handlers["nvidia"].as_deref(), Some("/opt/gpu"));
        assert_eq!(
            state.default.as_deref() == Some("nvidia"),
            request.default.is_some()
        );
        all.handlers
            .extend(request.handlers.iter().skip(1).cloned());
    }
    fixture.revert(&all);
    assert_eq!(fixture.files(), before);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(150))]

    #[test]
    fn any_daemon_json(
        members in subsequence(&JSON[..], 0..5).prop_shuffle(),
        space in select(&["", " ", "\n", "\n\t", "\n   "][..]),
        windows: bool,
        requests in prop::collection::vec(any_request(), 1..3),
    ) {
        let text = saved(&format!("{{{space}{}{space}}}", members.join(&format!(",{space}"))), windows);
        let parse = |text: &str| serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap();
        check(Fixture::new(Kind::Docker, &[("daemon.json", &text)]), "daemon.json", &requests, parse);
    }

    #[test]
    fn any_containerd_config(
        tables in subsequence(&CONTAINERD[..], 0..5).prop_shuffle(),
        (version, section) in select(&[(1, "plugins.cri"), (2, "CRI2"), (3, "CRI3"), (4, "CRI3")][..]),
        windows: bool,
        requests in prop::collection::vec(any_request(), 1..3),
    ) {
        let text = saved(&format!("version = {version}\n{}", tables.join("\n").replace("CRI", section)), windows);
        prop_assume!(toml::Editor::parse(&text).is_ok());
        let parse = |text: &str| toml::Editor::parse(text).unwrap().values().clone();
        check(Fixture::new(Kind::Containerd, &[("config.toml", &text)]), "config.toml", &requests, parse);
    }
}
