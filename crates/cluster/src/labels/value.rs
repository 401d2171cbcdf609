//! Makes any text a valid value of a label.

const MAX_LENGTH: usize = 63;

/// Drops the characters that a label cannot hold, joins the words with `-`, and cuts it to size.
pub(super) fn valid(text: &str) -> String {
    with_suffix(text, "")
}

/// `suffix` must be valid, and is never cut.
pub(super) fn with_suffix(text: &str, suffix: &str) -> String {
    let is_kept = |c: &char| c.is_ascii_alphanumeric() || "-_. ".contains(*c);
    let kept: String = text.chars().filter(is_kept).collect();
    let mut value = Vec::from_iter(kept.split_whitespace()).join("-");
    value.truncate(MAX_LENGTH.saturating_sub(suffix.len()));
    (value + suffix).trim_matches(['-', '_', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn names_become_values() {
        assert_eq!(valid("NVIDIA H100  80GB HBM3\n"), "NVIDIA-H100-80GB-HBM3");
        assert_eq!(
            valid("Standard PC (i440FX + PIIX, 1996)"),
            "Standard-PC-i440FX-PIIX-1996"
        );
        assert_eq!(valid("To be filled by O.E.M."), "To-be-filled-by-O.E.M");
        assert_eq!(
            with_suffix(
                "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
                "-MIG-1g.24gb-SHARED"
            ),
            "NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstat-MIG-1g.24gb-SHARED"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_value_is_valid_and_stays(text in "([-_. a-c]|\\PC){0,90}") {
            let value = valid(&text);
            let ends = [value.chars().next(), value.chars().last()];
            prop_assert!(value.len() <= MAX_LENGTH);
            prop_assert!(ends.iter().flatten().all(char::is_ascii_alphanumeric));
            prop_assert!(value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)));
            prop_assert_eq!(valid(&value), value);
        }
    }
}
