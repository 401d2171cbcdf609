//! The values of flags that a chart may set through variables, and may leave empty.

use std::str::FromStr;

use gpukit_model::{Problem, Result};

use super::switch;

pub(super) fn given<T: Clone>(flag: &Option<Given<T>>) -> Option<T> {
    flag.clone()?.0
}

pub(super) fn required<T: Clone>(flag: &Option<Given<T>>, name: &str) -> Result<T> {
    given(flag).ok_or_else(|| {
        let variable = name.to_uppercase().replace('-', "_");
        Problem::invalid(
            format!("--{name} is missing"),
            format!("give it, or set {variable}"),
        )
    })
}

pub(super) fn is_on(flag: &Option<Given<Switch>>) -> Option<bool> {
    given(flag).map(|Switch(on)| on)
}

pub(super) fn first_set<const N: usize>(variables: [&'static str; N]) -> &'static str {
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    variables.into_iter().find(is_set).unwrap_or(variables[0])
}

/// Charts set variables to the empty string to leave them unset.
#[derive(Clone)]
pub(super) struct Given<T>(pub(super) Option<T>);

impl<T: FromStr> FromStr for Given<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let text = Some(text.trim()).filter(|text| !text.is_empty());
        text.map(str::parse).transpose().map(Self)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Switch(pub(super) bool);

impl FromStr for Switch {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self> {
        switch::parse(text)
            .map(Self)
            .map_err(|remedy| Problem::new("this is a switch", remedy))
    }
}
