//! Compares what the container saw with what it should have.

use std::io;

use rustix::io::Errno;

use super::probe::{Answer, Opened, Question};
use crate::report::{Finding, listed};

pub(super) struct Expected<'a> {
    /// The subject of each sentence.
    pub(super) container: String,
    pub(super) uuids: Vec<&'a str>,
    pub(super) question: &'a Question,
    /// What came of opening the granted nodes outside the container.
    pub(super) on_host: Vec<Opened>,
}

/// Whether the attempt was stopped before it reached the driver.
fn is_barred(opened: Opened) -> bool {
    let barriers = [Errno::PERM, Errno::ACCESS, Errno::NOENT];
    opened.is_some_and(|code| barriers.contains(&Errno::from_raw_os_error(code)))
}

pub(super) fn judge(expected: &Expected<'_>, answer: &Answer) -> Finding {
    let Expected {
        container,
        uuids,
        question,
        on_host,
    } = expected;
    let fail = |what: String, remedy: &str| Finding::fail(format!("{container} {what}"), remedy);
    let others = "see the other checks, and the runtime's log with log-level = \"debug\"";

    for ((node, inside), outside) in question.granted.iter().zip(&answer.granted).zip(on_host) {
        if let Some(code) = inside.filter(|_| is_barred(*inside) || inside != outside) {
            let error = io::Error::from_raw_os_error(code);
            return fail(
                format!("cannot open {}: {error}", node.path.display()),
                others,
            );
        }
    }
    let withheld = question.withheld.iter().zip(&answer.withheld);
    let reached: Vec<_> = withheld
        .filter(|(_, opened)| !is_barred(**opened))
        .collect();
    if !reached.is_empty() {
        let paths = listed(reached.iter().map(|(node, _)| node.path.display()));
        let remedy = "check that the low-level runtime enforces device cgroups, and that no CDI spec or hook adds devices";
        return fail(format!("can also open {paths}"), remedy);
    }
    if !answer.unloadable.is_empty() {
        return fail(
            format!("cannot load the driver: {}", answer.unloadable.join("; ")),
            others,
        );
    }
    let (uuid, count) = (listed(uuids), uuids.len());
    let those = match count {
        1 => "that GPU and no other",
        _ => "them",
    };
    let (libraries, see) = match question.has_nvml {
        true => ("libcuda and NVML", "NVML and CUDA see"),
        false => ("libcuda", "CUDA sees"),
    };
    // Where no driver answers even the host, NVML and CUDA can say nothing of the container.
    if let Some(Some(code)) = on_host.first() {
        return Finding::ok(format!(
            "{container} may open {those}, and loads {libraries}; \
             the driver was not called, since the GPU does not answer the host either: {}",
            io::Error::from_raw_os_error(*code)
        ));
    }
    match (&answer.nvml, &answer.cuda) {
        (Err(cause), _) | (_, Err(cause)) => fail(format!("has the driver, but {cause}"), others),
        (Ok(seen), _) if question.has_nvml && seen != uuids => fail(
            format!("should see {uuid} alone, but NVML lists [{}]", listed(seen)),
            others,
        ),
        (_, Ok(counted)) if usize::try_from(*counted) == Ok(count) => {
            Finding::ok(format!("{container} opens {those}; {see} {uuid} alone"))
        }
        (_, Ok(counted)) => fail(
            format!("should see {uuid} alone, but CUDA counts {counted}"),
            others,
        ),
    }
}

#[cfg(test)]
mod tests {
    use gpukit_model::inventory::Node;

    use super::*;
    use crate::Status;

    /// The simulated node has no driver behind its nodes, so only this reaches these branches.
    #[test]
    fn where_the_gpu_answers_nvml_and_cuda_must_see_it_alone() {
        let node = |minor| Node {
            path: format!("/dev/nvidia{minor}").into(),
            major: 195,
            minor,
            mode: 0o666,
            gid: 0,
        };
        let expected = Expected {
            container: "it".into(),
            uuids: vec!["GPU-a"],
            question: &Question {
                granted: vec![node(1)],
                withheld: vec![node(0)],
                has_nvml: true,
            },
            on_host: vec![None],
        };
        let sound = Answer {
            granted: vec![None],
            withheld: vec![Some(Errno::PERM.raw_os_error())],
            unloadable: Vec::new(),
            nvml: Ok(vec!["GPU-a".into()]),
            cuda: Ok(1),
        };
        assert_eq!(judge(&expected, &sound).status, Status::Ok);

        type Fault = fn(&mut Answer);
        let faults: [(Fault, &str); 8] = [
            (
                |a| a.granted[0] = Some(Errno::NXIO.raw_os_error()),
                "cannot open /dev/nvidia1",
            ),
            (|a| a.withheld[0] = None, "can also open /dev/nvidia0"),
            (|a| a.nvml = Ok(vec![]), "NVML lists []"),
            (|a| a.nvml = Ok(vec!["GPU-b".into()]), "NVML lists [GPU-b]"),
            (
                |a| a.nvml = Ok(vec!["GPU-a".into(), "GPU-b".into()]),
                "NVML lists [GPU-a, GPU-b]",
            ),
            (|a| a.nvml = Err("no NVML".into()), "no NVML"),
            (|a| a.cuda = Err("error 802".into()), "error 802"),
            (|a| a.cuda = Ok(2), "CUDA counts 2"),
        ];
        for (fault, words) in faults {
            let mut answer = sound.clone();
            fault(&mut answer);
            let finding = judge(&expected, &answer);
            assert!(
                finding.status == Status::Fail && finding.detail.contains(words),
                "{finding:?}"
            );
        }
    }
}
