//! Keeps variables and passwords out of a bug report.

use std::path::Path;

use gpukit_model::cdi::Spec;
use gpukit_model::programs::OUR_RUNTIME;
use gpukit_model::rootfs::HOOK_NAME;

pub(crate) const HIDDEN: &str = "(hidden)";
/// Their arguments name only the driver's files.
const KNOWN_HOOKS: [&str; 3] = [HOOK_NAME, OUR_RUNTIME, "nvidia-ctk"];
const QUOTES: [char; 2] = ['"', '\''];

/// An administrator may have added variables, annotations and hooks of any kind to a spec.
pub(crate) fn hide_in_spec(mut spec: Spec) -> Spec {
    let devices = spec.devices.iter_mut();
    let parts = devices.map(|device| (&mut device.annotations, &mut device.container_edits));
    for (annotations, edits) in parts.chain([(&mut spec.annotations, &mut spec.container_edits)]) {
        annotations
            .values_mut()
            .for_each(|value| *value = HIDDEN.to_owned());
        let is_known = |path: &Path| KNOWN_HOOKS.iter().any(|name| path.ends_with(name));
        for hook in edits.hooks.iter_mut().filter(|hook| !is_known(&hook.path)) {
            hook.args = vec![HIDDEN.to_owned()];
        }
        let of_hooks = edits.hooks.iter_mut().flat_map(|hook| &mut hook.env);
        for entry in edits.env.iter_mut().chain(of_hooks) {
            let name = entry.split('=').next().unwrap_or_default();
            if !is_ours(name) {
                *entry = format!("{name}={HIDDEN}");
            }
        }
    }
    spec
}

/// An error may quote the value that it is about, which may be a URL or a variable.
pub(crate) fn hide_in_text(text: &str) -> String {
    String::from_iter(
        without_credentials(text)
            .split_inclusive(QUOTES)
            .map(without_value),
    )
}

fn is_ours(variable: &str) -> bool {
    variable.starts_with("NVIDIA_CTK_") || variable == "NVIDIA_VISIBLE_DEVICES"
}

/// `quoted` runs from behind one quote to the next, which JSON may have escaped.
fn without_value(quoted: &str) -> String {
    let is_variable = |name: &str| {
        !name.is_empty()
            && name
                .chars()
                .all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
    };
    match quoted.split_once('=') {
        Some((name, rest)) if is_variable(name) && !is_ours(name) && rest.ends_with(QUOTES) => {
            let value = rest.trim_end_matches(QUOTES).trim_end_matches('\\');
            format!("{name}={HIDDEN}{}", &rest[value.len()..])
        }
        _ => quoted.to_owned(),
    }
}

fn without_credentials(text: &str) -> String {
    let mut parts = text.split("://");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let url = (part.split(|letter: char| letter.is_whitespace() || letter == '"')).next();
        result += "://";
        match url.and_then(|url| url.rfind('@')) {
            Some(at) => result.extend([HIDDEN, &part[at..]]),
            None => result += part,
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_secret_is_taken_out_of_a_message() {
        for (text, hidden) in [
            ("cannot be 'TOKEN=a=b c'.", "cannot be 'TOKEN=(hidden)'."),
            (
                r#""string \"KEY=é\", not""#,
                r#""string \"KEY=(hidden)\", not""#,
            ),
            (
                "via http://me:p@ss@proxy:1 or a@b",
                "via http://(hidden)@proxy:1 or a@b",
            ),
        ] {
            assert_eq!(hide_in_text(text), hidden);
        }
        for kept in [
            "'NVIDIA_VISIBLE_DEVICES=0'",
            "\"nvidia.com/gpu=0\"",
            "pid=1, name=a\n",
        ] {
            assert_eq!(hide_in_text(kept), kept);
        }
    }
}
