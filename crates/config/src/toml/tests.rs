use gpukit_model::capability::Capabilities;
use gpukit_model::request::UnprivilegedEnv;
use proptest::prelude::*;

use super::*;
use crate::types::{Mode, OnGpuFailure};

const EDITED: &str = r#"# An administrator's rules.
accept-nvidia-visible-devices-envvar-when-unprivileged = false
swarm-resource = "DOCKER_RESOURCE_GPU, OTHER"

[nvidia-container-cli]
root = "/run/nvidia/driver" # the Operator's
ldconfig = "@/sbin/ldconfig.real"

[nvidia-container-runtime]
runtimes = ["/opt/runsc", "runc"]
modes.cdi = { default-kind = "management.nvidia.com/gpu" }

[gpukit]
on-gpu-failure = "start-without-gpu"
"#;

#[test]
fn reads_what_is_set_and_defaults_the_rest() {
    let mut expected = Config::default();
    assert_eq!(expected.runtimes, ["runc", "crun"]);
    assert_eq!(
        (expected.mode, expected.on_gpu_failure),
        (Mode::Auto, OnGpuFailure::Refuse)
    );
    assert_eq!(expected.supported_capabilities, Capabilities::ALL);
    expected.requests.unprivileged_env = UnprivilegedEnv::Ignored;
    expected.requests.swarm_variables = vec!["DOCKER_RESOURCE_GPU".into(), "OTHER".into()];
    expected.driver.root = Some("/run/nvidia/driver".into());
    expected.runtimes = vec!["/opt/runsc".into(), "runc".into()];
    expected.default_kind = "management.nvidia.com/gpu".into();
    expected.on_gpu_failure = OnGpuFailure::StartWithoutGpu;

    assert_eq!(Config::parse(EDITED).unwrap(), expected);
    let from_windows = format!(
        "\u{feff}{}",
        EDITED.replace('\n', " \r\n").replace(" = ", "\t=  ")
    );
    assert_eq!(Config::parse(&from_windows).unwrap(), expected);
}

#[test]
fn errors_name_line_value_and_remedy() {
    for (text, expected) in [
        (
            "\ndisable-require = \"true\"",
            "line 2: `disable-require` cannot be \"true\". To fix: make it true or false, without quotes",
        ),
        (
            "[gpukit]\non-gpu-failure = 'start'",
            "line 2: `gpukit.on-gpu-failure` cannot be 'start'. To fix: make it one of \"refuse\", \"start-without-gpu\"",
        ),
        (
            "nvidia-container-cli = 3",
            "line 1: `nvidia-container-cli` cannot be 3. To fix: make it a table",
        ),
        (
            "[nvidia-container-cli]\nroot = 'driver'",
            "line 2: `nvidia-container-cli.root` cannot be 'driver'. To fix: make it an absolute path in quotes",
        ),
        (
            "[nvidia-container-runtime]\nruntimes = []",
            "line 2: `nvidia-container-runtime.runtimes` cannot be []. To fix: make it name a runtime, as in [\"runc\"]",
        ),
    ] {
        assert_eq!(Config::parse(text).unwrap_err().to_string(), expected);
    }
    let zeroed = Config::parse("disable-require = true\n\0\0\0\0").unwrap_err();
    assert!(
        zeroed.cause.starts_with("line 2: it holds NUL bytes"),
        "{zeroed}"
    );
}

#[test]
fn the_runtime_is_salvaged_beside_a_wrong_value() {
    let text = format!("disable-require = 1\n{EDITED}");
    assert!(Config::parse(&text).is_err());
    assert_eq!(Config::salvage(&text).runtimes, ["/opt/runsc", "runc"]);
}

#[test]
fn misspelt_and_misplaced_keys_are_ignored_and_get_a_suggestion() {
    let text = "mode = 'cdi'\n[gpukit]\non-gpu-faliure = 1\ncolour = 2\n";
    assert_eq!(Config::parse(text).unwrap(), Config::default());
    let found = Config::unknown_keys(text);
    let found: Vec<_> = found
        .iter()
        .map(|key| (&*key.name, key.line, key.suggestion))
        .collect();
    let expected = [
        ("mode", 1, Some(keys::MODE.name)),
        ("gpukit.on-gpu-faliure", 3, Some(keys::ON_GPU_FAILURE.name)),
        ("gpukit.colour", 4, None),
    ];
    assert_eq!(found, expected);
}

proptest! {
    #[test]
    fn any_damage_gives_a_runtime_or_an_error_with_a_line(
        start in 0..EDITED.len(),
        length in 0..40_usize,
        junk in "[\\PC\n\0]{0,8}",
    ) {
        let end = (start + length).min(EDITED.len());
        let text = format!("{}{junk}{}", &EDITED[..start], &EDITED[end..]);
        prop_assert!(!Config::salvage(&text).runtimes.is_empty());
        if let Err(problem) = Config::parse(&text) {
            prop_assert!(problem.cause.starts_with("line "), "{problem}");
            prop_assert!(!problem.to_string().contains('\n'), "{problem}");
        }
    }
}

#[test]
fn a_key_counts_in_lower_or_upper_case() {
    let text =
        "DISABLE-REQUIRE = true\n[NVIDIA-CONTAINER-RUNTIME]\nmode = 'cdi'\nLog-Level = 'x'\n";
    let config = Config::parse(text).unwrap();
    assert!(config.disable_require && config.mode == Mode::Cdi && config.log_level == "info");
    let unknown = Config::unknown_keys(text);
    assert_eq!(unknown.len(), 1);
    assert_eq!(unknown[0].suggestion, Some(keys::LOG_LEVEL.name));
}

#[test]
fn spellings_that_disagree_are_refused() {
    assert!(Config::parse("disable-require = true\nDISABLE-REQUIRE = true").is_ok());
    for text in [
        "disable-require = true\nDISABLE-REQUIRE = false",
        // NVIDIA's reader would not look into the second table.
        "[gpukit]\nGPUKIT = 1\n[GPUKIT]\ncuda-compat = false",
    ] {
        let cause = Config::parse(text).unwrap_err().cause;
        let line = format!("line {}: ", text.lines().count());
        assert!(
            cause.starts_with(&line) && cause.contains("disagree"),
            "{cause}"
        );
    }
}

#[test]
fn the_table_agrees_with_itself() {
    for (index, key) in keys::KEYS.iter().enumerate() {
        assert!(!keys::KEYS[..index].contains(key), "{}", key.name);
        let default = key.kind.default_value();
        assert!(
            default.is_null() || key.check(&default).is_ok(),
            "{}",
            key.name
        );
        if let Some(Kind::Choice(words) | Kind::Choices(words)) = key.setting.map(|s| s.kind) {
            assert!(words.iter().all(|word| key.check(&(*word).into()).is_ok()));
        }
    }
    // Each of these checks that the types of its fields fit their keys.
    let _ = (keys::Share::default(), keys::AgentConfig::default());
}
