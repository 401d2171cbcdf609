//! The requests `free` and `free:N`, for GPUs that nobody holds.

use crate::cdi::split_name;
use crate::select::Device;
use crate::text::abridged;
use crate::version::parse_number;
use crate::{Problem, Result, topology};

const KEYWORD: &str = "free";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FreeRequest<'a> {
    /// As in `nvidia.com/gpu=free`.
    pub kind: Option<&'a str>,
    /// At least 1.
    pub count: usize,
}

impl<'a> FreeRequest<'a> {
    /// `None` if none of the names asks for free GPUs.
    pub fn among(names: &'a [String]) -> Result<Option<Self>> {
        let Some((kind, count)) = names.iter().find_map(|name| split(name)) else {
            return Ok(None);
        };
        let request = abridged(names, 4);
        if names.len() > 1 {
            return Err(Problem::invalid(
                format!("{request} mixes `free` with other devices"),
                "ask for all of them at once, as in free:2",
            ));
        }
        match parse_number(count).filter(|count| *count > 0) {
            Some(count) => Ok(Some(Self {
                kind,
                count: count as usize,
            })),
            None => Err(Problem::invalid(
                format!("{request} does not give a number of GPUs"),
                "write free for one GPU, or a number after a colon, as in free:2",
            )),
        }
    }
}

/// The kind and the count, as they are written.
fn split(written: &str) -> Option<(Option<&str>, &str)> {
    let (kind, name) = match split_name(written) {
        Some((kind, _)) if !kind.ends_with("nvidia.com/gpu") => return None,
        Some((kind, name)) => (Some(kind), name),
        None => (None, written),
    };
    let (word, count) = name.split_once(':').unwrap_or((name, "1"));
    word.eq_ignore_ascii_case(KEYWORD).then_some((kind, count))
}

/// The `count` best connected of `free`, as the device plugin would choose them. `None` if there
/// are too few.
pub fn choose<'a>(free: &[Device<'a>], count: usize) -> Option<Vec<Device<'a>>> {
    if free.len() < count {
        return None;
    }
    // MIG devices cannot reach each other, so any are as good as any others.
    if free.iter().any(|device| device.mig.is_some()) {
        return Some(free[..count].to_vec());
    }
    let score = |from: &Device<'_>, to: &Device<'_>| {
        let mut peers = from.gpu.peers.iter();
        (peers.find(|peer| peer.index == to.gpu.index)).map_or(0, topology::score)
    };
    let row = |from| free.iter().map(|to| score(from, to)).collect();
    let scores: Vec<Vec<u32>> = free.iter().map(row).collect();
    let places = topology::choose(&scores, &[], count);
    Some(places.into_iter().map(|place| free[place]).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(list: &str) -> Result<Option<(Option<String>, usize)>, String> {
        let names: Vec<_> = list.split(',').map(str::to_owned).collect();
        let request = FreeRequest::among(&names).map_err(|problem| problem.cause)?;
        Ok(request.map(|request| (request.kind.map(str::to_owned), request.count)))
    }

    #[test]
    fn reads_each_spelling_and_names_what_is_wrong() {
        let kind = Some("nvidia.com/gpu".to_owned());
        assert_eq!(read("FREE"), Ok(Some((None, 1))));
        assert_eq!(read("nvidia.com/gpu=free:2"), Ok(Some((kind, 2))));
        for other in ["0,1", "0:1", "freezer", "a.com/nic=free"] {
            assert_eq!(read(other), Ok(None), "{other}");
        }
        for (list, cause) in [
            ("free:0", "does not give a number"),
            ("free:", "does not give a number"),
            ("free:-1", "does not give a number"),
            ("free:99999999999", "does not give a number"),
            ("0,free", "mixes"),
            ("free:1,free:2", "mixes"),
        ] {
            assert!(read(list).unwrap_err().contains(cause), "{list}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_count_is_read_back(count in 1..100_000_usize) {
            prop_assert_eq!(read(&format!("free:{count}")), Ok(Some((None, count))));
        }
    }
}
