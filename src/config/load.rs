//! Reads a config file and the files it includes into one valid `Config`.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::document::{Document, Value};
use super::error::{ConfigError, Fault};
use super::{Config, Included, KeySource, Secret, Service, VERSION, de, otel, validate};

const MAX_INCLUDED_FILES: usize = 4096;

/// The files that a load read or looked for, whether or not it succeeded.
#[derive(Debug, Default)]
pub struct Sources {
    files: Vec<PathBuf>,
    patterns: Vec<String>,
    when_read: FilesVersion,
}

/// Changes when a file does, including by a swap of a symlink on its path.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct FilesVersion(BTreeMap<PathBuf, Option<FileState>>);

#[derive(Debug, PartialEq, Eq)]
struct FileState {
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

impl Sources {
    /// The state of the files now, if it is not the one that was read.
    pub fn changes(&self) -> Option<FilesVersion> {
        let matched = self.patterns.iter().flat_map(|pattern| matching(pattern));
        let paths = self.files.iter().cloned().chain(matched);
        let now = FilesVersion(paths.map(|path| (path.clone(), file_state(&path))).collect());
        (now != self.when_read).then_some(now)
    }

    fn read(&mut self, path: &Path) -> Result<Document, ConfigError> {
        // Stamped first, so that a write during the read shows as a change.
        self.when_read.0.entry(path.to_owned()).or_insert_with(|| file_state(path));
        let document = Document::read(path)?;
        check_version(&document)?;
        Ok(document)
    }

    fn watch(&mut self, path: &mut PathBuf, directory: &Path) {
        *path = directory.join(&path);
        self.files.push(path.clone());
        self.when_read.0.entry(path.clone()).or_insert_with(|| file_state(path));
    }

    fn read_secret(&mut self, source: &mut KeySource, directory: &Path) -> Result<(), Fault> {
        source.secret = match (&mut source.file, &source.env) {
            (Some(file), None) => {
                self.watch(file, directory);
                Secret::from_file(file)?
            }
            (None, Some(name)) => Secret::from_variable(name)?,
            _ => return Err(Fault::new("a secret comes from one place", "give `file` or `env`")),
        };
        Ok(())
    }

    /// Reads the secrets and other files that the main file names.
    fn read_named(&mut self, config: &mut Config, main: &Document) -> Result<(), ConfigError> {
        let directory = directory_of(&main.path);
        let at = |place: &str, fault| {
            main.error_under(&place.split('.').map(str::to_owned).collect::<Vec<_>>(), fault)
        };
        let keys = config.context.iter_mut().flat_map(|context| &mut context.keys.0);
        for (number, key) in keys.enumerate() {
            self.read_secret(key, directory)
                .and_then(|()| key.secret.check_as_key())
                .map_err(|fault| at(&format!("context.keys.{number}"), fault))?;
        }
        if let Some(password) = config.cluster.as_mut().and_then(|on| on.password.as_mut()) {
            self.read_secret(password, directory).map_err(|fault| at("cluster.password", fault))?;
        }
        for (place, file) in config.files_mut() {
            self.watch(&mut file.path, directory);
            file.read().map_err(|fault| at(place, fault))?;
        }
        Ok(())
    }

    /// Makes its paths relative to its own file, and reads what they name.
    fn complete_service(
        &mut self,
        service: &mut Service,
        keys: &[&str],
        home: &Document,
    ) -> Result<(), ConfigError> {
        let directory = directory_of(&home.path);
        let backends = service.backends.iter_mut().flat_map(|all| &mut all.0);
        let lists = service.endpoints.iter_mut().chain(backends.map(|own| &mut own.endpoints));
        for endpoint in lists.flat_map(|endpoints| &mut endpoints.0) {
            endpoint.resolve_against(directory);
        }
        let Some(ca) = service.tls.as_mut().and_then(|tls| tls.ca.as_mut()) else { return Ok(()) };
        self.watch(&mut ca.path, directory);
        let keys: Vec<_> = keys.iter().chain(&["tls", "ca"]).map(ToString::to_string).collect();
        ca.read().map_err(|fault| home.error_under(&keys, fault))
    }

    fn add_include(&mut self, directory: &Path, written: &str) -> Result<Vec<PathBuf>, Fault> {
        if !written.contains(['*', '?', '[']) {
            self.files.push(directory.join(written));
            return Ok(vec![directory.join(written)]);
        }
        let base = glob::Pattern::escape(&directory.to_string_lossy());
        let pattern = Path::new(&base).join(written).to_string_lossy().into_owned();
        glob::Pattern::new(&pattern).map_err(|error| {
            let cause = format!("`{written}` is not a file pattern: {}", error.msg);
            Fault::new(cause, "write it like `services.d/*.yaml`")
        })?;
        let paths = matching(&pattern);
        self.patterns.push(pattern);
        Ok(paths)
    }
}

fn file_state(path: &Path) -> Option<FileState> {
    let file = path.metadata().ok()?;
    Some(FileState {
        identity: (file.dev(), file.ino()),
        size: file.size(),
        changed: (file.ctime(), file.ctime_nsec()),
    })
}

fn matching(pattern: &str) -> Vec<PathBuf> {
    // Leaves out editors' hidden files and a ConfigMap's `..data`.
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let paths = glob::glob_with(pattern, options).into_iter().flatten().flatten();
    paths.filter(|path| !path.is_dir()).take(MAX_INCLUDED_FILES + 1).collect()
}

pub fn load(path: &Path) -> (Result<Config, ConfigError>, Sources) {
    let mut sources = Sources { files: vec![path.to_owned()], ..Sources::default() };
    (load_from(path, &mut sources), sources)
}

/// Does for a config made of flags what `load` does for one in a file.
pub fn complete(mut config: Config) -> Result<Config, Fault> {
    otel::fill(&mut config);
    config.files_mut().into_iter().try_for_each(|(_, file)| file.read())?;
    validate::check(&config).map_err(|violation| violation.fault)?;
    Ok(config)
}

fn load_from(path: &Path, sources: &mut Sources) -> Result<Config, ConfigError> {
    let main = sources.read(path)?;
    if matches!(main.root.value, Value::Null) {
        return Err(ConfigError::in_file(
            path,
            Fault::new("the file is empty", "add `version: 1`"),
        ));
    }
    let mut config: Config = de::settings(&main)?;
    let directory = directory_of(path);
    config.inbound.ports.0.iter_mut().for_each(|port| port.app.resolve_against(directory));
    sources.complete_service(&mut config.service_defaults, &["service_defaults"], &main)?;
    for (name, service) in &mut config.services {
        sources.complete_service(service, &["services", name], &main)?;
    }

    otel::fill(&mut config);
    sources.read_named(&mut config, &main)?;

    // Which file each included service came from, to point at its mistakes.
    let mut homes: HashMap<String, PathBuf> = HashMap::new();
    for file in included_files(&main, &std::mem::take(&mut config.include), sources)? {
        let document = sources.read(&file)?;
        for (name, mut service) in de::settings::<Included>(&document)?.services {
            sources.complete_service(&mut service, &["services", &name], &document)?;
            if config.services.insert(name.clone(), service).is_some() {
                let first = homes.get(&name).map_or(path, PathBuf::as_path);
                let cause = format!("the service `{name}` is already given in {}", first.display());
                let fault = Fault::new(cause, "give each service once");
                return Err(document.error_under(&["services".to_owned(), name], fault));
            }
            homes.insert(name, file.clone());
        }
    }

    let Err(validate::Violation { keys, fault }) = validate::check(&config) else {
        return Ok(config);
    };
    let home = match keys.as_slice() {
        [section, name, ..] if section == "services" => homes.get(name),
        _ => None,
    };
    Err(home.map_or(Ok(main), |file| Document::read(file))?.error_under(&keys, fault))
}

fn included_files(
    main: &Document,
    include: &[String],
    sources: &mut Sources,
) -> Result<Vec<PathBuf>, ConfigError> {
    let mut files = Vec::new();
    for (at, written) in include.iter().enumerate() {
        let here = |fault| main.error_under(&["include".to_owned(), at.to_string()], fault);
        files.extend(sources.add_include(directory_of(&main.path), written).map_err(here)?);
        if files.len() > MAX_INCLUDED_FILES {
            let cause = format!("more than {MAX_INCLUDED_FILES} files are included");
            return Err(here(Fault::new(cause, "narrow the pattern")));
        }
    }
    sources.when_read.0.extend(files.iter().map(|file| (file.clone(), file_state(file))));
    files.sort();
    files.dedup();
    // `*.yaml` beside the main file matches the main file too.
    files.retain(|file| !file.components().eq(main.path.components()));
    Ok(files)
}

/// Comes before all other checks, since a newer format may have keys that this one lacks.
fn check_version(document: &Document) -> Result<(), ConfigError> {
    let Some((_, node)) = document.root.child("version") else { return Ok(()) };
    if node.text().is_some_and(|text| text.trim().parse() == Ok(VERSION)) {
        return Ok(());
    }
    let cause = format!("unknown config version `{}`", node.text().unwrap_or_default());
    let fault = Fault::new(cause, format!("this nearside reads `version: {VERSION}`"));
    Err(document.error(node.span.clone(), fault))
}

fn directory_of(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}
