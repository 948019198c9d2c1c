//! Reads a policy with its teams' files and its boundaries, and compiles them into one `Config`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::compile::{self, CompileError, Compiled, FileKind, Sources};
use super::inputs::{self, Digest, PolicyFiles, PolicyInputs, UNREADABLE};
use super::settings::PolicySyntax;
use super::teams::{self, TeamFile, TeamHistory};
use super::{Config, ConfigError, TeamFault, Warning, preset, team_path, yaml};
use crate::common::spanned::{Diagnostic, Position, Spanned};
use crate::policy::Boundary;

/// Where a policy comes from.
#[derive(Clone, Debug, Default)]
pub struct PolicySource {
    pub file: Option<PathBuf>,
    pub presets: Vec<String>,
    /// Boundaries that hold whatever the policy says.
    pub boundaries: Vec<PathBuf>,
    /// One more, which holds if it exists.
    pub system_boundary: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Use,
    Review,
}

#[derive(Default)]
pub struct LoadedBoundaries {
    pub boundaries: Vec<Boundary>,
    pub errors: Vec<ConfigError>,
    pub inputs: PolicyInputs,
    digests: Vec<(PathBuf, Digest)>,
    warnings: Vec<Warning>,
}

impl PolicySource {
    pub fn of_file(file: impl Into<PathBuf>) -> Self {
        Self {
            file: Some(file.into()),
            ..Self::default()
        }
    }

    /// A team whose file is broken is left out, and listed in `team_faults`.
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_after(&TeamHistory::default())
    }

    /// As `load`, but such a team keeps its last good text if that is still acceptable.
    pub fn load_after(&self, history: &TeamHistory) -> Result<Config, ConfigError> {
        self.load_for(Purpose::Use, history)
    }

    /// For a command that judges a policy and does not serve it. A team's fault is an error, and a
    /// certificate or key that has an absolute path may be missing.
    pub fn load_for_review(&self) -> Result<Config, ConfigError> {
        let config = self.load_for(Purpose::Review, &TeamHistory::default())?;
        match config.team_faults.is_empty() {
            true => Ok(config),
            false => Err(ConfigError::join(
                config.team_faults.iter().map(|it| &it.error),
            )),
        }
    }

    /// The boundary that the policy names now, whether or not it compiles.
    pub fn present_boundary(&self) -> Option<PathBuf> {
        let (file, mut files) = (self.file.as_deref()?, PolicyFiles::default());
        let typed: PolicySyntax = yaml::parse(&files.read_policy(file).ok()?).ok()?;
        let relative = files.relative_path(&typed.boundary?).ok()?;
        Some(team_path(Some(file), &relative.to_string_lossy()))
    }

    /// Loads this source's boundaries and `named`, the policy's own. One that cannot be used has
    /// an entry in `errors`, and refuses everything.
    pub fn load_boundaries(&self, named: Option<&Path>) -> LoadedBoundaries {
        let mut loaded = LoadedBoundaries::default();
        let system = self.system_boundary.as_deref().filter(|path| {
            let is_absent = fs::symlink_metadata(path).is_err_and(|why| {
                matches!(
                    why.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                )
            });
            if is_absent {
                loaded.inputs.add(path, UNREADABLE, false);
            }
            !is_absent
        });
        let given = self.boundaries.iter().map(PathBuf::as_path);
        let mut seen = BTreeSet::new();
        for file in system.into_iter().chain(given).chain(named) {
            if !seen.insert(std::path::absolute(file).ok()) {
                continue;
            }
            let mut files = PolicyFiles::default();
            let policy = match load_boundary(file, &mut files) {
                Ok(compiled) => {
                    let warn = |warning| Warning::new(warning, Some(file));
                    (loaded.warnings).extend(compiled.warnings.into_iter().map(warn));
                    Some(Arc::new(compiled.policy))
                }
                Err(error) => {
                    loaded.errors.push(error);
                    None
                }
            };
            loaded.boundaries.push(Boundary {
                file: file.into(),
                policy,
            });
            loaded.digests.extend(files.digests);
            loaded.inputs.merge(files.inputs);
        }
        loaded
    }

    fn load_for(&self, purpose: Purpose, history: &TeamHistory) -> Result<Config, ConfigError> {
        let presets = self.presets.iter().map(|name| preset(name));
        let presets = presets.collect::<Result<Vec<_>, _>>()?;
        let file = self.file.as_deref();
        let mut files = PolicyFiles::default();
        files.missing = (purpose == Purpose::Review).then(BTreeSet::new);
        let text = match file {
            Some(file) => (files.read_policy(file)).map_err(|why| unreadable(file, &why))?,
            None => String::new(),
        };
        let locate = |diagnostic| ConfigError::with_excerpt(diagnostic, file, &text);
        let mut typed: PolicySyntax = yaml::parse(&text).map_err(locate)?;
        let named = typed
            .boundary
            .as_ref()
            .map(|it| named_boundary(it, file, &files));
        let named = named.transpose().map_err(locate)?;
        let boundaries = self.load_boundaries(named.as_deref());
        if !boundaries.errors.is_empty() {
            return Err(ConfigError::join(boundaries.errors.iter()));
        }
        let mut warnings = Vec::new();
        let mut teams = teams::read(&typed.include, &mut files, history, &mut warnings, locate)
            .map_err(locate)?;

        // Each round without a result rejects a text, and a team has two at most.
        let compiled = loop {
            let sources = Sources {
                kind: FileKind::Policy,
                flags: &presets,
                teams: &teams,
                owners: &history.owners,
            };
            let faults = match compile::compile(typed, &sources, &mut files) {
                Ok(mut compiled) => {
                    compiled.policy = compiled
                        .policy
                        .with_boundaries(boundaries.boundaries.clone());
                    let faults = too_open_teams(&compiled, &teams);
                    if purpose == Purpose::Review || faults.is_empty() {
                        break compiled;
                    }
                    faults
                }
                Err(CompileError::Policy(diagnostic)) => return Err(locate(diagnostic)),
                Err(CompileError::Teams(faults)) => faults,
            };
            let mut rejected = BTreeSet::new();
            for (number, fault) in faults.into_iter().filter(|it| rejected.insert(it.0)) {
                let team = teams.iter_mut().find(|team| team.number == number);
                team.ok_or_else(|| ConfigError::new(fault.message.clone()))?
                    .reject(fault, file);
            }
            typed = yaml::parse(&text).map_err(locate)?;
        };

        let warn = |warning: Diagnostic| {
            let team = teams.iter().find(|team| team.number == warning.at.file);
            let path = team.map(|team| team_path(file, &team.name));
            Warning::new(warning, path.as_deref().or(file))
        };
        let warnings = warnings.into_iter().chain(compiled.warnings).map(warn);
        let warnings = warnings.chain(boundaries.warnings).collect();
        let mut team_faults = Vec::from_iter(teams.iter().filter_map(|team| {
            Some(TeamFault {
                error: team.error.clone()?,
                team: Some(team.name.clone()),
                keeps_last_good: team.text.is_some(),
            })
        }));
        team_faults.extend(compiled.unusable_tests.into_iter().map(|fault| TeamFault {
            error: locate(fault),
            team: None,
            keeps_last_good: false,
        }));
        let own_digest = match files.digests.first() {
            Some((_, digest)) => *digest,
            None => inputs::sha256(self.presets.join("\n").as_bytes()),
        };
        let sha256 = combined_digest(own_digest, &teams, &boundaries.digests);
        let is_named = |(path, _): &(PathBuf, _)| {
            (named.iter()).any(|it| std::path::absolute(it).is_ok_and(|it| it == *path))
        };
        let (own_boundary, outer_boundaries): (Vec<_>, _) =
            boundaries.digests.into_iter().partition(is_named);
        files.digests.extend(own_boundary);
        files.inputs.merge(boundaries.inputs);
        Ok(Config {
            policy: compiled.policy,
            secrets: compiled.secrets,
            run: compiled.run,
            agents: compiled.agents,
            tests: compiled.tests,
            warnings,
            team_faults,
            history: TeamHistory {
                owners: compiled.owners,
                last_good: (teams
                    .into_iter()
                    .filter_map(|team| Some((team.path, team.text?))))
                .collect(),
                settled: None,
            },
            sha256: hex::encode(sha256),
            files: files.digests,
            named_boundary: named,
            outer_boundaries,
            inputs: files.inputs,
            missing_files: files.missing.unwrap_or_default(),
            private_files: files.private,
            watched_files: files.watched,
        })
    }
}

/// The path of the policy's `boundary`, beside the policy's as that was given.
fn named_boundary(
    typed: &Spanned<String>,
    policy: Option<&Path>,
    files: &PolicyFiles,
) -> Result<PathBuf, Diagnostic> {
    let relative = typed.read(|text| files.relative_path(text))?;
    let path = files.folder.join(&relative);
    if files.is_policy(&path) {
        return Err(typed.error("this names the policy itself, which is a cycle"));
    }
    let name = relative.to_string_lossy();
    (files.check_inside(&path)).map_err(|why| typed.error(format!("cannot read {name}: {why}")))?;
    Ok(team_path(policy, &name))
}

fn load_boundary(file: &Path, files: &mut PolicyFiles) -> Result<Compiled, ConfigError> {
    let text = files.read_policy(file).map_err(|why| {
        ConfigError::new(format!(
            "cannot read the boundary {}: {why}",
            file.display()
        ))
    })?;
    let locate = |diagnostic| ConfigError::with_excerpt(diagnostic, Some(file), &text);
    let sources = Sources {
        kind: FileKind::Boundary,
        flags: &[],
        teams: &[],
        owners: &Default::default(),
    };
    let compiled = match compile::compile(yaml::parse(&text).map_err(locate)?, &sources, files) {
        Ok(compiled) => compiled,
        Err(CompileError::Policy(diagnostic)) => return Err(locate(diagnostic)),
        Err(CompileError::Teams(_)) => {
            return Err(ConfigError::new("a boundary has no teams".into()));
        }
    };
    let mut tests = compiled.tests.iter();
    match tests.find_map(|test| Some((test.line, test.too_open(&compiled.policy)?))) {
        Some((line, why)) => Err(locate(
            Position::new(line, 1).error(format!("this test {why}")),
        )),
        None => Ok(compiled),
    }
}

/// A fault for each team that lets out what a test forbids, be that its own or the policy's.
fn too_open_teams(compiled: &Compiled, teams: &[TeamFile]) -> Vec<(u32, Diagnostic)> {
    let faults = compiled.tests.iter().filter_map(|test| {
        let name = test.role_team(&compiled.policy)?;
        let why = test.too_open(&compiled.policy)?;
        let file = teams.iter().find(|team| team.name == *name)?.number;
        Some((
            file,
            match test.team {
                Some(_) => Position {
                    file,
                    ..Position::new(test.line, 1)
                }
                .error(format!("this test {why}")),
                None => Position::default()
                    .error(format!("the policy's own test on line {} {why}", test.line)),
            },
        ))
    });
    faults.collect()
}

/// With neither teams nor boundaries, the policy's own.
fn combined_digest(own: Digest, teams: &[TeamFile], boundaries: &[(PathBuf, Digest)]) -> Digest {
    let texts = teams.iter().filter_map(|team| team.text.as_ref());
    let of_teams = texts.map(|text| inputs::sha256(text.as_bytes()));
    let all = [own]
        .into_iter()
        .chain(of_teams)
        .chain(boundaries.iter().map(|it| it.1));
    match &all.collect::<Vec<_>>()[..] {
        [only] => *only,
        all => inputs::sha256(all.as_flattened()),
    }
}

fn unreadable(file: &Path, why: &io::Error) -> ConfigError {
    let advice = match why.kind() {
        io::ErrorKind::NotFound => "; write one with `keystile init`, or pass --policy or --preset",
        _ => "",
    };
    let file = file.display();
    ConfigError::new(format!("cannot read the policy {file}: {why}{advice}"))
}
