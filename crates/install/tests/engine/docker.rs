use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use super::*;

fn fixture(text: &str) -> Fixture {
    Fixture::new(Kind::Docker, &[("daemon.json", text)])
}

#[test]
fn new_keys_follow_the_layout_and_other_bytes_stay() {
    let before = "{\n  \"size\": 123456789012345678901234567890,\n  \"features\": {\"buildkit\": true},\n  \"ratio\": 1.10\n}";
    let after = r#"{
  "size": 123456789012345678901234567890,
  "features": {"buildkit": true,"cdi": true},
  "ratio": 1.10,
  "runtimes": {
    "nvidia": {
      "path": "/opt/gpu",
      "args": []
    }
  },
  "default-runtime": "nvidia"
}"#;
    let request = Request {
        enable_cdi: true,
        ..request(true)
    };
    fixture(before).round_trip(&request, &[("daemon.json", after)]);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    fixture(&windows(before)).round_trip(&request, &[("daemon.json", &windows(after))]);
}

#[test]
fn a_missing_or_empty_file_is_started_and_put_back() {
    let after = "{\n    \"runtimes\": {\n        \"nvidia\": {\n            \"path\": \"/opt/gpu\",\n            \"args\": []\n        }\n    }\n}\n";
    for mut fixture in [
        Fixture::new(Kind::Docker, &[]),
        fixture(""),
        fixture("\n"),
        fixture("\u{feff}\r\n"),
        fixture("{ }\n"),
    ] {
        fixture.round_trip(&request(false), &[("daemon.json", after)]);
    }
}

#[test]
fn reverting_restores_the_default_and_keeps_later_edits() {
    let before = r#"{"default-runtime":"fast","runtimes":{"fast":{"path":"/bin/crun"}}}"#;
    let mut fixture = fixture(before);
    fixture.configure(&request(true));
    assert_eq!(fixture.low_level_runtimes(), ["/bin/crun", "runc", "crun"]);
    let state = fixture.engine.inspect(&fixture.undo).unwrap();
    assert_eq!(
        (
            state.default.unwrap(),
            state.handlers["nvidia"].clone().unwrap()
        ),
        ("nvidia".into(), "/opt/gpu".into())
    );
    let later = |text: &str| text.replacen('{', r#"{"debug":true,"#, 1);
    fixture.write("daemon.json", &later(&fixture.read("daemon.json")));
    fixture.revert(&request(true));
    assert_eq!(fixture.read("daemon.json"), later(before));
}

#[test]
fn a_default_that_the_site_chose_afterwards_stays() {
    let mut fixture = fixture(r#"{"default-runtime":"old"}"#);
    fixture.configure(&request(true));
    fixture.write(
        "daemon.json",
        &fixture.read("daemon.json").replacen("nvidia", "new", 1),
    );
    fixture.revert(&request(true));
    assert_eq!(fixture.read("daemon.json"), r#"{"default-runtime":"new"}"#);
}

#[test]
fn our_default_is_withdrawn_when_no_longer_asked_for() {
    let mut fixture = fixture(r#"{"default-runtime":"old"}"#);
    fixture.configure(&request(true));
    fixture.configure(&request(false));
    assert_eq!(
        fixture
            .engine
            .inspect(&fixture.undo)
            .unwrap()
            .default
            .unwrap(),
        "old"
    );
}

#[test]
fn a_handler_of_the_same_program_goes_and_one_of_another_is_put_back() {
    let with = |path| {
        format!(
            r#"{{"debug":true,"default-runtime":"nvidia","runtimes":{{"nvidia":{{"path":"{path}"}}}}}}"#
        )
    };
    fixture(&with("/usr/bin/other"))
        .round_trip(&request(true), &[("daemon.json", &with("/opt/gpu"))]);
    let mut fixture = fixture(&with("/opt/gpu"));
    fixture.revert(&request(true));
    assert_eq!(fixture.read("daemon.json"), r#"{"debug":true}"#);
}

#[test]
fn a_record_that_was_stored_but_never_applied_does_no_harm() {
    let mut fixture = fixture("{}");
    fixture.configure(&request(true));
    let mut moved = request(true);
    moved.handlers[0].program = "/opt/moved".into();
    fixture.undo = fixture
        .engine
        .configure(&moved, &fixture.undo)
        .unwrap()
        .undo;
    fixture.configure(&moved);
    fixture.revert(&moved);
    assert_eq!(fixture.read("daemon.json"), "{}");
}

#[test]
fn a_bad_file_is_named_with_its_line() {
    for (text, cause) in [
        (
            "{\n\"a\": 1,\n}",
            "line 3 is not valid JSON: trailing comma",
        ),
        ("[]", "it is not a JSON object"),
        (
            r#"{"runtimes": {"nvidia": {"runtimeType": "io.containerd.runc.v2"}}}"#,
            r#"the runtime "nvidia" has "runtimeType", which Docker refuses beside a path"#,
        ),
        (
            r#"{"runtimes": {"nvidia": {"runtimeType": "", "options": {"a": 1}}}}"#,
            r#"the runtime "nvidia" has "options", which Docker refuses beside a path"#,
        ),
        (r#"{"runtimes": []}"#, r#""runtimes" is not a JSON object"#),
    ] {
        assert_eq!(fixture(text).refusal(), format!("DIR/daemon.json: {cause}"));
    }
}

#[test]
fn a_link_and_a_mode_stay() {
    let mut fixture = Fixture::new(Kind::Docker, &[("real.json", "{}")]);
    let real = fixture.directory.path().join("real.json");
    fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
    symlink("real.json", &fixture.engine.config).unwrap();
    fixture.configure(&request(false));
    assert!(fixture.engine.config.is_symlink() && fixture.read("real.json").contains("/opt/gpu"));
    assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_plan_can_be_rolled_back_and_does_not_overwrite_a_newer_file() {
    let mut fixture = fixture("{}");
    let plan = fixture.configure(&request(false));
    let transaction = gpukit_edit::transaction::Transaction::new(&plan.changes);
    transaction.undo().unwrap();
    assert_eq!(fixture.read("daemon.json"), "{}");
    fixture.write("daemon.json", "{ }");
    assert!(
        plan.apply()
            .unwrap_err()
            .cause
            .ends_with("changed by another program meanwhile")
    );
    assert_eq!(fixture.read("daemon.json"), "{ }");
}
