//! containerd's `config.toml`, its imports and our drop-in.
//!
//! containerd 2 merges imported files key by key, so there a small drop-in does. containerd 1 takes
//! the CRI section whole from the last file that has one: a small drop-in would discard the
//! administrator's settings, and a copy of them would hide later edits. So that file is edited
//! instead. The same is done when containerd's release is not known.

mod bundled;
mod edit;
mod files;
mod schema;
mod takeover;

use std::path::Path;

use gpukit_edit::toml;
use gpukit_linux::program;
use gpukit_model::{Problem, Result, without_bom};
use serde_json::Value;

use self::files::Files;
use self::schema::Version;
use super::file::EngineFile;
use super::handlers::Handlers;
use super::{Engine, Kind, Plan, Replaced, Request, State};
use gpukit_edit::change;
use gpukit_edit::document::{Document, at, join, leaves};

/// The first line of our drop-in, which distinguishes it from NVIDIA's.
const MARK: &str = "# GPU runtimes, added by gpukit.";

struct Config<'a> {
    engine: &'a Engine,
    files: Files,
    /// The version of the files, never that of a dump, because containerd migrates what it dumps.
    version: Version,
    /// Whether the engine merges imports, if that is known.
    merges: Option<bool>,
    /// The engine's built-in config, or null.
    defaults: Value,
    notes: Vec<String>,
}

pub(super) fn is_template(path: &Path) -> Result<bool> {
    let named = path
        .extension()
        .is_some_and(|extension| extension == "tmpl");
    let text = change::read(path)?.unwrap_or_default();
    Ok(match toml::Editor::parse(&text) {
        // A new template would replace the distribution's whole config.
        Ok(file) => named && leaves(file.values()).is_empty(),
        Err(_) => {
            text.contains("{{")
                && (named || text.lines().any(|line| line.trim_start().starts_with("{{")))
        }
    })
}

/// The engine with the file that containerd really reads as its config.
fn rendered(engine: &Engine) -> Result<Engine> {
    let mut engine = engine.clone();
    if engine.is_template()? {
        engine.config.set_file_name("config.toml");
    }
    Ok(engine)
}

/// Whether containerd merges the drop-in into its config as that is, so that no other file needs an
/// edit.
pub(super) fn merges_drop_in(engine: &Engine) -> Result<bool> {
    let files = Files::load(&rendered(engine)?, &Replaced::default())?;
    Ok(files.drop_in_position.is_some() && Version::of(&files.configs[0])? >= Some(Version(3)))
}

pub(super) fn inspect(engine: &Engine, undo: &Replaced) -> Result<State> {
    let engine = rendered(engine)?;
    Ok(Config::load(&engine, &Request::default(), undo)?
        .known_handlers()?
        .state(undo, false))
}

pub(super) fn configure(engine: &Engine, request: &Request, undo: &Replaced) -> Result<Plan> {
    if engine.is_template()? && !engine.merges_drop_in()? {
        return Err(Problem::new(
            format!(
                "{} is a Go template, which cannot be edited safely",
                engine.config.display()
            ),
            "leave it as it is and restart k3s or RKE2, which add the nvidia runtime themselves when they find \
             nvidia-container-runtime; their option default-runtime makes it the default",
        ));
    }
    let engine = &rendered(engine)?;
    let mut config = Config::load(engine, request, undo)?;
    config.check_k0s_accepts()?;
    let mut undo = undo.without_files();
    let home = config.home()?;
    config.state_version()?;
    config.take_over(home, request)?;
    if home.is_some() {
        config.delete_empty_drop_in();
    } else {
        config.start_drop_in()?;
    }
    let now = config.known_handlers()?;
    let file = match (home, &mut config.files.drop_in) {
        (None, Some(drop_in)) => drop_in,
        _ => &mut config.files.configs[home.unwrap_or(0)],
    };
    let version = config.version;
    version.layout().remember(file, &now, request, &mut undo);
    if config.merges != Some(true) {
        edit::keep_built_in_runc(file, version, &now, request)?;
    }
    for handler in &request.handlers {
        config.notes.extend(edit::add_handler(
            file, version, &now, handler, request, &undo,
        )?);
    }
    edit::set_default(file, version, request)?;
    if request.enable_cdi {
        file.set(&version.key(&["enable_cdi"]), true)?;
    }
    if home.is_none() {
        config.override_spellings(request)?;
    }
    config.warn(home, request);

    // The drop-in is written before the import of it, and removed after its content has moved.
    let Files {
        mut configs,
        drop_in,
        ..
    } = config.files;
    if let Some(drop_in) = drop_in {
        configs.insert(if home.is_some() { configs.len() } else { 0 }, drop_in);
    }
    let changes = configs
        .into_iter()
        .filter_map(|file| file.finish(&mut undo))
        .collect();
    Ok(Plan {
        changes,
        notes: config.notes,
        undo,
    })
}

pub(super) fn revert(engine: &Engine, request: &Request, undo: &Replaced) -> Result<Plan> {
    if engine.is_template()? && !engine.merges_drop_in()? {
        return Ok(Plan::default());
    }
    let engine = &rendered(engine)?;
    let mut config = Config::load(engine, request, undo)?;
    config.take_over(config.home()?, request)?;
    let version = config.version;
    config.files.configs[1..].sort_by_key(|file| version.layout().defines(file, request));
    let configs = config.files.configs.iter_mut();
    for file in configs.chain(&mut config.files.drop_in) {
        edit::remove_handlers(file, request, undo)?;
    }
    if let Some(drop_in) = &mut config.files.drop_in {
        drop_in.restore_all(|_, _| false)?;
        drop_in.remove(&config.version.key(&["enable_cdi"]))?;
    }
    let drop_in_stays = !config.delete_empty_drop_in();

    let Files {
        mut configs,
        drop_in,
        ..
    } = config.files;
    let imports_needed = drop_in_stays || imports_other_files(engine, &configs[0])?;
    for file in &mut configs {
        file.restore_all(|file, key| match key {
            ["imports"] => imports_needed,
            ["version"] if imports_needed && file.is_ours(&["imports"]) => true,
            _ => edit::is_needed(file, key, request),
        })?;
    }
    // A default is removed before the handler that it names, and the drop-in after its content has
    // moved, so that containerd can start after each write.
    configs.extend(drop_in);
    let changes = configs
        .into_iter()
        .filter_map(|file| file.finish(&mut Replaced::default()))
        .collect();
    Ok(Plan {
        changes,
        notes: config.notes,
        ..Plan::default()
    })
}

impl<'a> Config<'a> {
    fn load(engine: &'a Engine, request: &Request, undo: &Replaced) -> Result<Self> {
        let files = Files::load(engine, undo)?;
        let stated: Vec<_> = files
            .configs
            .iter()
            .map(Version::of)
            .collect::<Result<_>>()?;
        // k3s and MicroK8s bring a containerd of their own, of which the one in PATH says nothing.
        let usual = engine.host.seen(&Engine::new(Kind::Containerd).config);
        let is_usual = program::is_same(&usual, &engine.config) || usual == engine.config;
        let is_empty = |file: &EngineFile| leaves(file.document.values()).is_empty();
        let is_new = !is_usual && !request.legacy && files.configs.iter().all(is_empty);
        let mut version = stated.into_iter().flatten().next();
        if version.is_none() && (is_new || bundled::is_k0s_import(engine)) {
            version = bundled::version(engine)?;
        }
        let version = match version {
            Some(version) => version,
            None if request.legacy || files.configs.iter().any(needs_version_1) => Version(1),
            None => Version(2),
        };
        let reads_this_file = engine.executable.is_some() || is_usual;
        let defaults = reads_this_file
            .then(|| engine.ask(&["config", "default"]).ok())
            .flatten();
        let merges = match &defaults {
            _ if version >= Version(3) => Some(true),
            Some(defaults) => Some(Version::of_dump(defaults) >= Version(3)),
            None => None,
        };
        Ok(Self {
            engine,
            files,
            version,
            merges,
            defaults: defaults.unwrap_or_default(),
            notes: Vec::new(),
        })
    }

    /// The index of the administrator's file that gets the handlers, or `None` for the drop-in.
    fn home(&self) -> Result<Option<usize>> {
        let configs = &self.files.configs;
        let versions: Vec<_> = configs.iter().map(Version::of).collect::<Result<_>>()?;
        // containerd 2.0 and 2.1 migrate the merged config by the version of the last file, so one
        // more file could stop the migration of the older ones.
        let mixed = versions
            .iter()
            .flatten()
            .any(|version| *version != self.version);
        if self.may_use_drop_in()
            && self.merges == Some(true)
            && self.version > Version(1)
            && !mixed
        {
            return Ok(None);
        }
        let has_section = |file: &EngineFile| file.get(&self.version.section()).is_some();
        Ok(Some(configs.iter().rposition(has_section).unwrap_or(0)))
    }

    /// A file that k0s imports is a drop-in already.
    fn may_use_drop_in(&self) -> bool {
        self.files.drop_in.is_some() && !bundled::is_k0s_import(self.engine)
    }

    fn handlers(&self) -> Handlers {
        schema::handlers(&schema::section(
            self.files.loaded(),
            self.version,
            self.merges != Some(false),
        ))
    }

    fn known_handlers(&self) -> Result<Handlers> {
        let (mut handlers, source) = (self.handlers(), self.engine.source()?);
        let section = at(&source, &Version::of_dump(&source).section());
        handlers.fill_from(schema::handlers(section.unwrap_or(&Value::Null)));
        Ok(handlers)
    }

    /// With a file of an older version k0s keeps running, but refuses to start at the next reboot.
    fn check_k0s_accepts(&self) -> Result<()> {
        if self.version >= Version(3) || !bundled::is_k0s_import(self.engine) {
            return Ok(());
        }
        match bundled::version(self.engine)? {
            Some(Version(needed @ 3..)) => Err(self.files.configs[0].blame(Problem::new(
                format!("it is of version {}, and k0s starts only with version {needed}", self.version.0),
                "delete the file if it holds only GPU runtimes, or else convert it; then run this again",
            ))),
            _ => Ok(()),
        }
    }

    /// A file without a version is of version 1.
    fn state_version(&mut self) -> Result<()> {
        let unstated = self
            .files
            .configs
            .iter()
            .all(|file| file.get(&["version"]).is_none());
        if unstated && self.version > Version(1) {
            self.files.configs[0].set(&["version"], self.version.0)?;
        }
        Ok(())
    }

    fn start_drop_in(&mut self) -> Result<()> {
        let Some(drop_in) = &mut self.files.drop_in else {
            return Ok(());
        };
        let text = drop_in.document.to_string();
        if !text.starts_with(MARK) {
            let (newline, text) = (toml::newline_of(&text), without_bom(&text));
            drop_in.document = Document::parse(&format!("{MARK}{newline}{text}"))?;
        }
        drop_in.document.set(&["version"], &self.version.0.into())?;
        if self.files.drop_in_position.is_none() {
            let import = files::import_of(self.engine, &drop_in.path)?.into();
            self.files.configs[0].edit(&["imports"], |main| {
                main.change(&["imports"], |file, key| file.push(key, &import))
            })?;
            self.files.drop_in_position = Some(self.files.configs.len());
        }
        Ok(())
    }

    /// The administrator may have a handler of the same name as one in the drop-in.
    fn override_spellings(&mut self, request: &Request) -> Result<()> {
        let Some(drop_in) = &mut self.files.drop_in else {
            return Ok(());
        };
        for handler in &request.handlers {
            for option in ["BinaryName", "SystemdCgroup"] {
                let table = self.version.layout().handler_key(&handler.name);
                let key = join(&table, &["options", option]);
                for file in &self.files.configs {
                    drop_in.document.override_spellings(&file.document, &key)?;
                }
            }
        }
        Ok(())
    }

    /// Deletes a drop-in that sets nothing. Returns false if the drop-in still has settings.
    fn delete_empty_drop_in(&mut self) -> bool {
        let Some(drop_in) = &mut self.files.drop_in else {
            return true;
        };
        let is_empty = leaves(drop_in.document.values())
            .iter()
            .all(|(key, _)| key == &["version"]);
        if is_empty && !self.files.drop_in_required {
            drop_in.delete();
        }
        is_empty
    }

    fn warn(&mut self, home: Option<usize>, request: &Request) {
        let main = &self.files.configs[0];
        let mut notes = Vec::new();
        match home.map(|index| &self.files.configs[index]) {
            Some(file) if self.may_use_drop_in() && file.is_edited() => notes.push(format!(
                "the runtime goes into {}, not into a drop-in, as {}",
                file.path.display(),
                match self.merges {
                    Some(true) =>
                        "a drop-in would upset the migration of this config's older version",
                    _ => "on containerd 1.x a drop-in would replace the whole CRI section",
                }
            )),
            Some(_) => {}
            None => notes.extend(self.handlers().overridden(request)),
        }
        let lists = self
            .files
            .configs
            .iter()
            .filter_map(|file| file.get(&["disabled_plugins"])?.as_array());
        if lists
            .flatten()
            .any(|plugin| plugin == "cri" || plugin == Version(2).section()[1])
        {
            notes.push("disabled_plugins turns off CRI, the only part of containerd that uses this runtime; remove it there for Kubernetes".to_owned());
        }
        let built_in = at(&self.defaults, &Version::of_dump(&self.defaults).section());
        if request.enable_cdi && built_in.is_some_and(|section| section.get("enable_cdi").is_none())
        {
            notes.push(
                "this containerd has no CDI and ignores enable_cdi; it came with 1.7".to_owned(),
            );
        }
        if self.version == Version(1) && self.merges != Some(false) {
            notes.push("containerd 2.0 and 2.1 ignore the runtimes in a version 1 config; there, convert it to version 2".to_owned());
        }
        if main
            .document
            .to_string()
            .lines()
            .take(3)
            .any(|line| line.starts_with('#') && line.contains("DO NOT EDIT"))
            && main.is_edited()
        {
            notes.push(format!(
                "{} is generated, so this edit is lost when it is generated again",
                main.path.display()
            ));
        }
        self.notes.extend(notes);
    }
}

/// Whether a file without a version says anything that version 2 would read differently.
fn needs_version_1(file: &EngineFile) -> bool {
    let lists = ["disabled_plugins", "required_plugins"]
        .into_iter()
        .filter_map(|key| file.get(&[key])?.as_array());
    let sections = file.get(&["plugins"]).and_then(Value::as_object);
    lists
        .flatten()
        .filter_map(Value::as_str)
        .any(|name| !name.contains('.'))
        || sections.is_some_and(|sections| !sections.is_empty())
}

/// Whether the administrator has added files that our import also loads.
fn imports_other_files(engine: &Engine, main: &EngineFile) -> Result<bool> {
    let ours = files::imports(main)?
        .pop()
        .filter(|_| main.is_ours(&["imports"]));
    let found = ours
        .map(|import| files::resolve(engine, &main.path, import))
        .transpose()?
        .unwrap_or_default();
    Ok(found
        .iter()
        .any(|path| Some(path) != engine.drop_in.as_ref()))
}
