//! Finds and reads the files that `include` names. Each is one team's, and a fault in one is that
//! team's alone: its last good text is tried, and failing that the team is left out.

pub mod claims;
pub mod grants;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::diagnostics::ConfigError;
use super::inputs::{Digest, FilePattern, PolicyFiles, UNREADABLE};
use super::settings::IncludeSyntax;
use crate::common::spanned::{Diagnostic, List, Position, Spanned};
use claims::Owners;
use grants::Grants;

const MAX_FILES: usize = 5000;

/// What a gateway remembers of the teams from one load to the next.
#[derive(Clone, Default)]
pub struct TeamHistory {
    pub owners: Owners,
    pub(super) last_good: BTreeMap<PathBuf, Arc<str>>,
    /// If given, the files that have stopped changing. Any other is not read yet.
    pub settled: Option<BTreeMap<PathBuf, Digest>>,
}

pub struct TeamFile {
    /// For `Position::file`.
    pub number: u32,
    /// Its path from the policy's folder.
    pub name: Arc<str>,
    pub path: PathBuf,
    pub grants: Grants,
    /// The text to compile. `None` if the team is left out.
    pub text: Option<Arc<str>>,
    /// What to try if that fails.
    last_good: Option<Arc<str>>,
    /// Why the text on disk is not in force.
    pub error: Option<ConfigError>,
}

/// One file, with every entry of `include` that names it.
struct Included {
    grants: Grants,
    /// The entry that names it without a pattern, if any.
    named_at: Option<Position>,
}

impl TeamFile {
    /// Goes on to the last good text, or else to none. `shown` is the policy's path as it was given.
    pub fn reject(&mut self, mut fault: Diagnostic, shown: Option<&Path>) {
        if fault.at.file != self.number {
            fault.at = Position::new(1, 1);
        }
        let (file, text) = (super::team_path(shown, &self.name), self.text.take());
        let error = || ConfigError::with_excerpt(fault, Some(&file), text.as_deref().unwrap_or(""));
        self.error.get_or_insert_with(error);
        self.text = self
            .last_good
            .take()
            .filter(|good| Some(good) != text.as_ref());
    }
}

/// An error is a fault of the policy itself. `locate` words one that is a team's.
pub fn read(
    typed: &List<IncludeSyntax>,
    files: &mut PolicyFiles,
    history: &TeamHistory,
    warnings: &mut Vec<Diagnostic>,
    locate: impl Fn(Diagnostic) -> ConfigError,
) -> Result<Vec<TeamFile>, Diagnostic> {
    let mut teams = Vec::new();
    for (number, (path, included)) in (1..).zip(find(typed, files, history, warnings)?) {
        let name = path.strip_prefix(&files.folder).unwrap_or(&path);
        let mut team = TeamFile {
            number,
            name: name.to_string_lossy().into(),
            last_good: history.last_good.get(&path).cloned(),
            grants: included.grants,
            text: None,
            error: None,
            path,
        };
        let text = files.read_team(&team.path);
        let digest = files.inputs.digest(&team.path).unwrap_or(UNREADABLE);
        let is_settled =
            (history.settled.as_ref()).is_none_or(|it| it.get(&team.path) == Some(&digest));
        match text {
            _ if !is_settled => {
                files.inputs.postpone(&team.path);
                team.text = team.last_good.take();
            }
            Ok(text) => team.text = Some(text.into()),
            // A file that only a pattern named was removed, and its team with it.
            Err(_) if included.named_at.is_none() && is_absent(&team.path) => continue,
            Err(why) => {
                let at = included.named_at.or(typed.at).unwrap_or_default();
                let fault = at.error(format!("cannot read {}: {why}", team.name));
                (team.error, team.text) = (Some(locate(fault)), team.last_good.take());
            }
        }
        teams.push(team);
    }
    Ok(teams)
}

fn is_absent(path: &Path) -> bool {
    fs::symlink_metadata(path).is_err_and(|why| why.kind() == io::ErrorKind::NotFound)
}

fn find(
    typed: &List<IncludeSyntax>,
    files: &mut PolicyFiles,
    history: &TeamHistory,
    warnings: &mut Vec<Diagnostic>,
) -> Result<BTreeMap<PathBuf, Included>, Diagnostic> {
    let mut found = BTreeMap::<_, Included>::new();
    for entry in &typed.items {
        let (file, given) = match &entry.value {
            IncludeSyntax::Short(file) => (
                Spanned {
                    value: file.clone(),
                    at: entry.at,
                },
                None,
            ),
            IncludeSyntax::Long(long) => (long.file.clone(), Some(&**long)),
        };
        let relative = file.read(|text| files.relative_path(text))?;
        let is_pattern = file.contains(['*', '?', '[']);
        let mut paths = vec![files.folder.join(&relative)];
        if is_pattern {
            let pattern = file.read(|_| FilePattern::new(&files.folder, &relative))?;
            paths = pattern.find();
            if paths.is_empty() {
                warnings.push(file.error("no file matches this"));
            }
            // An editor may have removed one just now, in order to write it anew.
            paths.extend((history.last_good.keys().filter(|it| pattern.matches(it))).cloned());
            files.inputs.patterns.push(pattern);
        }
        for path in paths {
            if files.is_policy(&path) {
                let why = "this names the policy itself, which is a cycle; keep the teams' files \
                           in a folder of their own";
                return Err(file.error(why));
            }
            let included = found.entry(path).or_insert_with(|| Included {
                grants: Grants::default(),
                named_at: None,
            });
            included.named_at = included.named_at.or((!is_pattern).then_some(file.at));
            given.into_iter().for_each(|it| included.grants.add(it));
        }
        if found.len() > MAX_FILES {
            return Err(file.error(format!("a policy includes at most {MAX_FILES} files")));
        }
    }
    Ok(found)
}
