//! The installed toolkit, and the engines that are to run it.

use gpukit_install::engine::{Kind, State};
use gpukit_install::package;
use gpukit_install::running::is_agent_down;
use gpukit_install::target::Target;
use gpukit_install::toolkit::{Fault, HOOK, RUNTIME};
use gpukit_model::cdi::{DEVICE_PLUGIN_KIND, GPU_KIND};
use gpukit_model::programs::{OUR_RUNTIME, is_gpu_runtime};

use super::{Findings, cdi};
use crate::facts::Facts;
use crate::report::{Finding, is_denial, listed};
use crate::routes::check_renewal;
use crate::setup::{Manager, Setup};

pub(super) fn toolkit(facts: &Facts) -> Findings {
    let setup = facts.setup();
    if setup.manager == Manager::Chart {
        return Err(Finding::skip(
            "pods get their GPUs as CDI devices, which need none",
        ));
    }
    if setup.toolkits.is_empty() {
        return Ok(vec![match &setup.runtime {
            Some(runtime) if package::is_placeholder(&setup.host.reach(runtime)) => Finding::fail(
                format!("{} is a placeholder that gives no GPU", runtime.display()),
                "install the gpukit package again, or run `sudo gpukit install`",
            ),
            Some(runtime) => Finding::ok(format!("the GPU runtime is {}", runtime.display())),
            None => Finding::warn(format!("there is no {RUNTIME}"), setup.install()),
        }]);
    }
    let packaged = package::version().filter(|_| setup.host.is_here());
    let findings = setup.toolkits.iter().map(|toolkit| {
        let mut status = toolkit.status();
        // The check of the config says that, with its own remedy.
        let damage = setup.config.intact().err().filter(|_| setup.manager == Manager::Administrator);
        (status.faults).retain(|fault| Some(&fault.problem) != damage.as_ref());
        let path = setup.host.on_host(&status.path);
        match &status.current {
            Some(release) if status.faults.is_empty() && packaged.as_ref().is_some_and(|version| *version != release.version) => Finding::warn(
                format!("{} holds gpukit {}, which is not the package's version", path.display(), release.version),
                "run `sudo gpukit uninstall`, then `sudo gpukit install` to use the package's programs",
            ),
            Some(release) if status.faults.is_empty() => Finding::ok(format!(
                "gpukit {} in {} is intact",
                release.version,
                path.display()
            )),
            _ => {
                let detail = format!("{}: {}", path.display(), listed(&status.faults));
                if status.faults.iter().all(|fault| is_denial(fault.problem.kind)) {
                    return Finding::skip(detail);
                }
                // The rest is for other routes, or has a check of its own.
                let is_needed = |fault: &Fault| {
                    let file = fault.file.as_deref();
                    file.is_some_and(|name| [RUNTIME, OUR_RUNTIME, "gpukit"].contains(&name))
                };
                let breaks = status.faults.iter().any(is_needed) || !status.path.is_dir();
                Finding::fault(breaks, detail, status.reinstall)
            }
        }
    });
    let agent = (setup.host.is_here() && is_agent_down()).then(|| {
        let detail = "the agent is enabled but not running, so no fault of a GPU is recorded";
        Finding::warn(
            detail,
            "run `sudo systemctl start gpukit-agent`, and see `journalctl -u gpukit-agent`",
        )
    });
    Ok(findings.chain(agent).collect())
}

pub(super) fn handlers(facts: &Facts) -> Findings {
    let setup = facts.setup();
    if setup.engines.is_empty() {
        return Err(Finding::skip("there is no Docker, containerd or CRI-O"));
    }
    let mut findings = Vec::new();
    for (target, state) in &setup.engines {
        if setup.host.is_here() {
            let problem = target.asked_by(&setup.toolkits).err();
            let finding = problem.map(|problem| Finding::of(false, &problem));
            // A damaged journal is the same finding for every engine.
            findings.extend(finding.filter(|finding| !findings.contains(finding)));
        }
        match state {
            Ok(state) => findings.extend(of_engine(setup, target, state)),
            Err(_) if target.engine.is_template() == Ok(true) => {
                findings.push(Finding::skip(format!(
                    "{}'s config is a template",
                    target.name
                )));
            }
            Err(problem) => findings.push(Finding::of(true, problem)),
        }
    }
    let all_read = setup.engines.iter().all(|(_, state)| state.is_ok());
    if all_read && !setup.has_gpu_handler() {
        let names = listed(setup.engines.iter().map(|(target, _)| &target.name));
        let detail = format!("no GPU runtime is registered with {names}");
        let specs = cdi::load(setup);
        let has_docker = setup
            .engines
            .iter()
            .any(|(target, _)| target.engine.kind == Kind::Docker);
        findings.push(
            if specs.has_kind(GPU_KIND) || specs.has_kind(DEVICE_PLUGIN_KIND) {
                Finding::ok(format!("{detail}, which leaves CDI devices"))
            } else if has_docker && setup.host.program(HOOK).is_some() {
                Finding::ok(format!("{detail}, which leaves `docker run --gpus`"))
            } else {
                Finding::warn(
                    format!("{detail}, and there is no CDI spec"),
                    setup.install(),
                )
            },
        );
    }
    Ok(findings)
}

pub(super) fn routes(facts: &Facts) -> Findings {
    let (setup, routes) = (facts.setup(), facts.routes());
    if routes.is_empty() {
        return Err(Finding::skip("no engine offers a way to ask for a GPU"));
    }
    let findings = routes.iter().map(|route| route.finding(setup));
    Ok(findings.chain(check_renewal(setup, routes)).collect())
}

fn of_engine(setup: &Setup, target: &Target, state: &State) -> Vec<Finding> {
    let (engine, mut findings, mut working) = (&target.name, Vec::new(), Vec::new());
    for (name, program) in &state.handlers {
        let Some(program) = program.as_deref().filter(|program| !program.is_empty()) else {
            continue;
        };
        let (for_gpus, is_default) = (
            is_gpu_runtime(program),
            state.default.as_ref() == Some(name),
        );
        if setup.host.program(program).is_some() {
            let mark = if is_default { " (the default)" } else { "" };
            working.extend(for_gpus.then(|| format!("{name}{mark}")));
        // A bare name may be in a directory that only the engine's `PATH` has.
        } else if for_gpus || program.contains('/') {
            let detail = format!(
                "{engine}'s runtime {name} is {program}, which is missing or not executable"
            );
            findings.push(if for_gpus {
                Finding::fail(detail, setup.install())
            } else {
                Finding::fault(
                    is_default,
                    detail,
                    format!("install it, or take {name} out of {engine}'s config"),
                )
            });
        }
    }
    if !working.is_empty() {
        findings.push(Finding::ok(format!("{engine} has {}", listed(working))));
    }
    findings
}
