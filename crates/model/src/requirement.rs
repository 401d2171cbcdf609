//! `NVIDIA_REQUIRE_*`: alternatives are split by spaces, and each is terms joined by commas.

use std::cmp::Ordering;

use crate::inventory::{Driver, Gpu};
use crate::select::Device;
use crate::{ErrorKind, Problem, Result, Version};

/// Each expression must hold for each of the devices.
pub fn check(expressions: &[String], driver: &Driver, devices: &[Device<'_>]) -> Result<()> {
    let mut gpus: Vec<_> = devices.iter().map(|device| Some(device.gpu)).collect();
    if gpus.is_empty() {
        gpus.push(None);
    }
    for expression in expressions {
        for gpu in &gpus {
            check_one(expression, driver, *gpu)?;
        }
    }
    Ok(())
}

const SKIP: &str = "set NVIDIA_DISABLE_REQUIRE=1 to skip this check";

fn check_one(expression: &str, driver: &Driver, gpu: Option<&Gpu>) -> Result<()> {
    let Some(first) = expression.split_whitespace().next() else {
        return Ok(());
    };
    'alternatives: for alternative in expression.split_whitespace() {
        for term in alternative.split(',').filter(|term| !term.is_empty()) {
            if !holds(term, driver, gpu).ok_or_else(|| invalid(term))? {
                continue 'alternatives;
            }
        }
        return Ok(());
    }
    let mut facts = format!("driver {}", driver.version);
    if let Some(cuda) = &driver.cuda_version {
        facts.push_str(&format!(", cuda {cuda}"));
    }
    if let Some(gpu) = gpu {
        facts.extend((!gpu.brand.is_empty()).then(|| format!(", brand {}", gpu.brand)));
        facts.extend(
            gpu.compute_capability
                .iter()
                .map(|arch| format!(", arch {arch}")),
        );
    }
    // Scripts and search engines know this failure by its opening words.
    Err(Problem::new(
        format!("requirement error: unsatisfied condition: {first} (this node has {facts})"),
        format!("upgrade the driver, use an image built for this node, or {SKIP}"),
    )
    .with_kind(ErrorKind::Unsupported))
}

fn invalid(term: &str) -> Problem {
    Problem::invalid(
        format!("requirement error: invalid expression {term:?}"),
        format!("compare cuda, driver, arch or brand, as in cuda>=12.4, or {SKIP}"),
    )
}

/// `None` for a term that cannot be parsed. A term about something that we do not know, such as the
/// CUDA version, holds.
fn holds(term: &str, driver: &Driver, gpu: Option<&Gpu>) -> Option<bool> {
    let is_operator = |character| "<>=!".contains(character);
    let (name, rest) = term.split_at(term.find(is_operator)?);
    let (operator, value) = rest.split_at(rest.find(|character| !is_operator(character))?);
    let accepts: fn(Ordering) -> bool = match operator {
        "=" => Ordering::is_eq,
        "!=" => Ordering::is_ne,
        "<" => Ordering::is_lt,
        "<=" => Ordering::is_le,
        ">" => Ordering::is_gt,
        ">=" => Ordering::is_ge,
        _ => return None,
    };
    let fact = match name.to_ascii_lowercase().as_str() {
        "cuda" => driver.cuda_version.as_ref(),
        "driver" => Some(&driver.version),
        "arch" => gpu.and_then(|gpu| gpu.compute_capability.as_ref()),
        "brand" if operator == "=" || operator == "!=" => {
            let wanted = operator == "=";
            let gpu = gpu.filter(|gpu| !gpu.brand.is_empty());
            return Some(gpu.is_none_or(|gpu| gpu.brand.eq_ignore_ascii_case(value) == wanted));
        }
        _ => return None,
    };
    let value: Version = value.parse().ok()?;
    Some(fact.is_none_or(|fact| accepts(fact.cmp(&value))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixture;

    fn verdict(expression: &str, names: &str) -> Result<()> {
        let inventory = fixture::inventory();
        let devices = inventory.select(&[names.to_owned()]).unwrap();
        check(&[expression.to_owned()], &inventory.driver, &devices)
    }

    #[test]
    fn commas_bind_tighter_than_spaces() {
        for (expression, expected) in [
            ("", true),
            ("cuda>=12.4", true),
            ("cuda>12.4", false),
            ("cuda>=12.10", false),
            ("cuda>=13.0 brand=tesla,driver>=550,driver<551", false),
            (
                "cuda>=13.0 brand=tesla,driver>=550 BRAND=nvidia,driver>=550,driver<551",
                true,
            ),
            ("arch>=8.0,arch!=9", false),
            ("brand!=geforce,driver=550.54.015", true),
        ] {
            assert_eq!(verdict(expression, "0").is_ok(), expected, "{expression}");
        }
        assert_eq!(verdict("arch>=99,brand=tesla", "none"), Ok(()));
    }

    #[test]
    fn failures_give_the_condition_and_the_facts() {
        assert_eq!(
            verdict("cuda>=13.0 brand=tesla", "0").unwrap_err().cause,
            "requirement error: unsatisfied condition: cuda>=13.0 \
             (this node has driver 550.54.15, cuda 12.4, brand Nvidia, arch 9.0)"
        );
        for term in [
            "cuda",
            "cuda>=",
            "cuda=>1",
            "cuda>=x",
            "brand>a",
            "colour=red",
        ] {
            let expected = format!("requirement error: invalid expression {term:?}");
            assert_eq!(verdict(term, "0").unwrap_err().cause, expected);
        }
    }

    proptest! {
        #[test]
        fn a_space_is_or_and_a_comma_is_and(
            a in "(cuda|driver|arch)(=|!=|<|<=|>|>=)(9|12|550)(\\.[0-9]{1,2})?",
            b in "brand!?=(nvidia|tesla)",
            junk in "\\PC{0,12}",
        ) {
            let ok = |expression: &str| verdict(expression, "0").is_ok();
            prop_assert_eq!(ok(&format!("{a} {b}")), ok(&a) || ok(&b));
            prop_assert_eq!(ok(&format!("{a},{b}")), ok(&a) && ok(&b));
            let junk = junk.replace(char::is_whitespace, "");
            let junk_after_a_false_term = ok(&format!("cuda<1,{junk}"));
            prop_assert!(!junk_after_a_false_term);
            prop_assert_eq!(ok(&junk), junk.chars().all(|character| character == ','));
        }
    }
}
