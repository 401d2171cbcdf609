//! An engine's runtime handlers: telling the administrator's from ours, and adding and removing ours.

use gpukit_model::Result;
use serde_json::{Map, Value};

use super::file::EngineFile;
use super::{Handler, Replaced, Request, State};
use gpukit_edit::document::{Document, at, is_zero, join, leaves, merge, text_at};

const USUAL_RUNTIMES: [&str; 2] = ["runc", "crun"];
const OUR_PREFIXES: [&str; 2] = ["nvidia", "gpukit"];

/// Where a config format keeps its handlers.
pub(super) struct Layout {
    /// The table that holds `runtimes` and the default's name.
    pub table: Vec<&'static str>,
    pub default: &'static str,
    /// Within a handler.
    pub program: &'static [&'static str],
}

impl Layout {
    pub(super) fn default_key(&self) -> Vec<&'static str> {
        join(&self.table, &[self.default])
    }

    pub(super) fn handler_key<'a>(&self, name: &'a str) -> Vec<&'a str> {
        join(&self.table, &["runtimes", name])
    }

    pub(super) fn program_key<'a>(&self, name: &'a str) -> Vec<&'a str> {
        join(&self.handler_key(name), self.program)
    }

    pub(super) fn read(&self, tree: &Value) -> Handlers {
        let all = at(tree, &join(&self.table, &["runtimes"])).and_then(Value::as_object);
        Handlers {
            default: text_at(tree, &self.default_key()).map(str::to_owned),
            all: all.cloned().unwrap_or_default(),
            program: self.program,
        }
    }

    pub(super) fn defines(&self, file: &EngineFile, request: &Request) -> bool {
        request
            .handlers
            .iter()
            .any(|handler| file.get(&self.handler_key(&handler.name)).is_some())
    }

    /// Records the default and the handlers that the request is about to replace in `file`.
    pub(super) fn remember<D: Document>(
        &self,
        file: &EngineFile<D>,
        now: &Handlers,
        request: &Request,
        undo: &mut Replaced,
    ) {
        if !now.default_is_ours(request) {
            undo.former_default = now.default.clone();
        }
        for handler in &request.handlers {
            let key = self.program_key(&handler.name);
            let differs = file
                .get(&key)
                .is_none_or(|program| *program != *handler.program);
            let theirs = file.get(&self.handler_key(&handler.name)).is_some()
                && differs
                && !file.was_set_by_us(&key);
            if theirs && !undo.borrowed.contains(&handler.name) {
                undo.borrowed.push(handler.name.clone());
            }
        }
    }

    /// Sets the default, or withdraws ours. In our drop-in, a default that names our handler is ours.
    pub(super) fn set_default<D: Document>(
        &self,
        file: &mut EngineFile<D>,
        request: &Request,
    ) -> Result<()> {
        let key = self.default_key();
        match &request.default {
            Some(name) => file.set(&key, &**name),
            None if file.restore(&key)? => Ok(()),
            None if file.is_drop_in()
                && self.read(file.document.values()).default_is_ours(request) =>
            {
                file.remove(&key)
            }
            None => Ok(()),
        }
    }

    /// Removes the request's handlers, and a default that would then name nothing. One of the same
    /// name that the administrator pointed at another program stays.
    pub(super) fn remove<D: Document>(
        &self,
        file: &mut EngineFile<D>,
        request: &Request,
        undo: &Replaced,
    ) -> Result<()> {
        let default = self.default_key();
        file.restore(&default)?;
        for Handler { name, program } in &request.handlers {
            let key = self.program_key(name);
            let ours = file.is_drop_in()
                || file.was_set_by_us(&key)
                || file.get(&key).is_some_and(|set| set == program);
            if !ours || undo.borrowed.contains(name) {
                continue;
            }
            file.remove(&self.handler_key(name))?;
            if file.get(&default).is_some_and(|default| default == name) {
                file.remove(&default)?;
            }
        }
        Ok(())
    }
}

pub(super) struct Handlers {
    pub default: Option<String>,
    pub all: Map<String, Value>,
    program: &'static [&'static str],
}

impl Handlers {
    /// Adds what only the engine's own dump knows. The files win, since the dump may be stale.
    pub(super) fn fill_from(&mut self, dump: Self) {
        let is_theirs = |name: &String| !dump.is_ours(name, &Request::default());
        self.default = self
            .default
            .take()
            .or(dump.default.clone().filter(is_theirs));
        for (name, entry) in dump.all.iter().filter(|(name, _)| is_theirs(name)) {
            let mut settings = Value::Object(Map::new());
            for (key, value) in leaves(entry)
                .into_iter()
                .filter(|(_, value)| !is_zero(value))
            {
                let nest = |inner, name: &&str| Value::from_iter([(*name, inner)]);
                merge(&mut settings, &key.iter().rev().fold(value.clone(), nest));
            }
            self.all.entry(name).or_insert(settings);
        }
    }

    pub(super) fn is_ours(&self, name: &str, request: &Request) -> bool {
        let program = self
            .program_of(name)
            .and_then(|path| path.rsplit('/').next());
        let ours = |name: &str| OUR_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let asked = |handler: &Handler| {
            handler.name == name || self.program_of(name) == Some(&handler.program)
        };
        request.handlers.iter().any(asked) || ours(name) || program.is_some_and(ours)
    }

    pub(super) fn default_is_ours(&self, request: &Request) -> bool {
        self.default
            .as_ref()
            .is_some_and(|name| self.is_ours(name, request))
    }

    /// The settings that the handler `name` should inherit, without the program.
    pub(super) fn inheritance(
        &self,
        name: &str,
        request: &Request,
        undo: &Replaced,
    ) -> Vec<(Vec<&str>, &Value)> {
        // If ours is the default and the former one is not recorded, a choice among several handlers
        // would be a guess. It could overwrite settings that were correctly inherited earlier.
        let forgotten = self.default_is_ours(request) && undo.former_default.is_none();
        let choices = self
            .all
            .keys()
            .filter(|name| self.is_low_level(name, request))
            .count();
        if forgotten && choices > 1 && self.all.contains_key(name) {
            return Vec::new();
        }
        let base = self
            .low_level(request, undo)
            .find_map(|name| self.all.get(name));
        let settings = base.map(leaves).unwrap_or_default().into_iter();
        settings.filter(|(key, _)| key != self.program).collect()
    }

    /// `by_name`: a handler without a program runs the one of its own name, as in CRI-O.
    pub(super) fn state(&self, undo: &Replaced, by_name: bool) -> State {
        let request = Request::default();
        let default = self.administrators_default(&request, undo);
        let programs = self.low_level(&request, undo).filter_map(|name| {
            // The default must come first even where it relies on `PATH`.
            let unnamed = if by_name {
                default.filter(|default| *default == name)
            } else {
                Some("runc")
            };
            self.program_of(name)
                .or(unnamed.filter(|_| default.unwrap_or("runc") == name))
        });
        let mut low_level_runtimes = Vec::new();
        for program in programs.chain(USUAL_RUNTIMES).map(str::to_owned) {
            if !low_level_runtimes.contains(&program) {
                low_level_runtimes.push(program);
            }
        }
        let handler = |name: &String| (name.clone(), self.program_of(name).map(str::to_owned));
        State {
            default: self.default.clone(),
            handlers: self.all.keys().map(handler).collect(),
            low_level_runtimes,
        }
    }

    /// Says which parts of the request a file that is read later overrides.
    pub(super) fn overridden(&self, request: &Request) -> Option<String> {
        let mut handlers = request.handlers.iter();
        let lost =
            handlers.find(|handler| self.program_of(&handler.name) != Some(&handler.program));
        let what = match lost {
            Some(handler) => format!("the runtime {}", handler.name),
            None if request.default.is_some() && request.default != self.default => {
                "the default runtime".to_owned()
            }
            None => return None,
        };
        Some(format!(
            "a config file that is read after the drop-in overrides {what}; remove the setting there"
        ))
    }

    fn program_of(&self, name: &str) -> Option<&str> {
        text_at(self.all.get(name)?, self.program)
    }

    fn administrators_default<'a>(
        &'a self,
        request: &Request,
        undo: &'a Replaced,
    ) -> Option<&'a str> {
        if self.default_is_ours(request) {
            &undo.former_default
        } else {
            &self.default
        }
        .as_deref()
    }

    /// Kata's, gVisor's and other shims take no runc-like program, so ours must not inherit from
    /// them.
    fn is_low_level(&self, name: &str, request: &Request) -> bool {
        let field = |field| text_at(self.all.get(name)?, &[field]);
        let shim = field("runtime_type").or_else(|| field("runtimeType"));
        let other_shim = |shim: &str| {
            shim == "vm"
                || (shim.contains('.') && !shim.contains(".runc.") && !shim.ends_with(".linux"))
        };
        !self.is_ours(name, request) && !shim.is_some_and(other_shim)
    }

    /// The names of the administrator's handlers, best first.
    fn low_level<'a>(
        &'a self,
        request: &'a Request,
        undo: &'a Replaced,
    ) -> impl Iterator<Item = &'a str> {
        let names = self
            .administrators_default(request, undo)
            .into_iter()
            .chain(USUAL_RUNTIMES);
        names.filter(|name| self.is_low_level(name, request))
    }
}
