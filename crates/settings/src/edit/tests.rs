use proptest::prelude::*;
use serde_json::json;

use super::*;

const P: &str = "settings.kubelet-device-plugins.nvidia";
const EARLIER: &str = "settings.kubernetes.device-plugins.nvidia";
const R: &str = "settings.nvidia-container-runtime";

fn pair(text: &str) -> Result<Edit> {
    Edit::from_pairs(&[text])
}

#[test]
fn every_form_of_input_gives_the_same_edit() {
    let expected = Edit::from_pairs(&[
        format!("{P}.time-slicing.replicas=4"),
        format!("{P}.device-list-strategy=cdi-cri,envvar"),
    ]);
    let inner = r#"{"kubelet-device-plugins": {"nvidia": {"time-slicing": {"replicas": 4},
        "device-list-strategy": ["cdi-cri", "envvar"], "pass-device-specs": null}},
        "nvidia-container-runtime": null}"#;
    let outer = format!(r#"{{"$schema": "x", "settings": {inner}}}"#);
    let toml = format!(
        "\u{feff}# ours\r\n[{EARLIER}]\r\n time-slicing.replicas=4\r\n\
         device-list-strategy = ['cdi-cri', 'envvar'] # both"
    );
    assert_eq!(expected.as_ref().unwrap().keys().count(), 2);
    for edit in [
        Edit::from_pairs(&[
            "kubernetes.device-plugins.nvidia.time-slicing.replicas=9",
            r#"kubelet-device-plugins."nvidia".time-slicing.replicas=4"#,
            r#"kubelet-device-plugins.nvidia.device-list-strategy=["cdi-cri","envvar"]"#,
        ]),
        Edit::from_json(inner),
        Edit::from_json(&format!(r#"{{"settings": {inner}}}"#)),
        Edit::from_document(&format!("\n {outer}")),
        Edit::from_document(&toml),
    ] {
        assert_eq!(edit, expected);
    }
}

#[test]
fn a_refusal_says_what_would_be_right() {
    let document = Edit::from_document;
    for (result, words) in [
        (
            pair(&format!("{P}.device-id-strategy=UUID")),
            "one of index, uuid",
        ),
        (
            pair(&format!("{P}.device-list-strategy=cdi-annotations")),
            "envvar, volume-mounts, cdi-cri",
        ),
        (
            pair(&format!("{P}.device-list-strategy=envvar,envvar")),
            "one or more of",
        ),
        (
            pair(&format!("{P}.device-list-strategy=[]")),
            "one or more of",
        ),
        (pair(&format!("{P}.pass-device-specs=yes")), "true or false"),
        (
            pair(&format!("{P}.pass-device-specs=null")),
            "true or false",
        ),
        (
            pair(&format!("{P}.time-slicing.replicas=1")),
            "from 2 to 2147483647",
        ),
        (
            pair(&format!("{P}.time-slicing.replicas=2147483648")),
            "from 2 to",
        ),
        (
            pair(&format!("{R}.driver-root=opt/driver")),
            "an absolute path",
        ),
        (pair(&format!("{R}.mode")), "write KEY=VALUE"),
        (
            pair(&format!("{P}.pass-devise-spec=true")),
            &format!("use {P}.pass-device-specs"),
        ),
        (
            pair(&format!("{P}.passDeviceSpecs=true")),
            &format!("use {P}.pass-device-specs"),
        ),
        (
            pair(&format!("{P}.replicas=3")),
            &format!("use {P}.time-slicing.replicas"),
        ),
        (
            pair("nvidia-runtime.log_level=debug"),
            &format!("use {R}.log-level"),
        ),
        (pair(&format!("{P}.time-slicing=2")), "a key of that group"),
        (
            pair("nri-plugin.enable=true"),
            "use settings.nri-plugin.enabled",
        ),
        (
            pair(&format!("{P}.enable=true")),
            &format!("use {P}.enabled"),
        ),
        (pair("motd=hello"), "run `gpukit settings`"),
        (pair(&format!("{EARLIER}.mps.replicas=49")), "2 to 48"),
        (
            pair(&format!("{P}.disable-health-checks=13,13")),
            "distinct XIDs",
        ),
        (pair(&format!("{P}.device-partitioning-strategy=on")), "mig"),
        (
            pair(&format!(r#"{P}.mig.profile."a100.40gb"=5"#)),
            "1, 2, 3, 4 or 7",
        ),
        (
            document(&format!("[{R}]\n\nmode = 3")),
            &format!("line 3: {R}.mode cannot be 3"),
        ),
        (document(&format!("[{R}]\nmode = {{}}")), "line 2"),
        (
            document(&format!("[{R}]\nmode = cdi")),
            "line 2 is not valid TOML",
        ),
        (document("{\n\"settings\": {,}}"), "line 2"),
        (
            document("[nvidia-container-runtime]\nmode = 'cdi'"),
            "top-level `settings`",
        ),
        (document(""), "no top-level `settings`"),
        (
            document(&format!(
                "{P}.pass-device-specs = true\n{EARLIER}.pass-device-specs = false"
            )),
            "given twice",
        ),
        (
            Edit::from_json(&format!(r#"{{"{}": {{"a": {{}}}}}}"#, "x".repeat(256))),
            "no setting",
        ),
        (Edit::from_json("[]"), "not a JSON object"),
        (Edit::unsetting(&[""]), "no setting"),
        (
            Edit::unsetting(&[format!("{R}.mod")]),
            &format!("use {R}.mode"),
        ),
    ] {
        let problem = result.expect_err(words).to_string();
        assert!(problem.contains(words), "{problem:?} lacks {words:?}");
    }
}

#[test]
fn unsetting_a_group_unsets_its_keys_alone() {
    let set = Edit::from_pairs(&[
        format!("{P}.time-slicing.replicas=3"),
        format!("{R}.mode=cdi"),
    ]);
    let settings = set.unwrap().applied_to(Settings::default());
    let left = |name| {
        Edit::unsetting(&[name])
            .unwrap()
            .applied_to(settings.clone())
    };
    let mode = json!({"nvidia-container-runtime": {"mode": "cdi"}});
    assert_eq!(left(EARLIER).inner_tree(|_| true), mode);
    assert!(left("settings").is_empty());
}

#[test]
fn each_setting_is_found_by_its_name_and_takes_its_default() {
    for key in names::all() {
        assert_eq!(names::find(&names::full(key)), Ok(key));
        forms::default(key).inspect(|default| forms::check(key, default).unwrap());
    }
}

proptest! {
    #[test]
    fn whatever_is_accepted_survives_being_printed_and_applied(
        key in prop::sample::select(Vec::from_iter(names::all())),
        parts in prop::collection::vec(prop::sample::select(
            &["true", "2", "7", "/", "é", "\"", "\\", ",", "=", " ", "[", "]", "\n", "envvar", "uuid"][..]
        ), 0..4),
    ) {
        match pair(&format!("{}={}", short(key), parts.concat())) {
            Ok(edit) => {
                let printed = edit.applied_to(Settings::default()).tree(|_| true);
                prop_assert_eq!(Edit::from_document(&printed.to_string()), Ok(edit));
            }
            Err(problem) => prop_assert!(problem.cause.contains(short(key))),
        }
    }
}
