//! Who has which rights: `admin-token` in the state folder, and the tokens and groups of `--operators`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::oidc;
use super::operator_names::OperatorNames;
use super::operators::{Operator, Right, RightsGrant};
use crate::access::actor::RoleScope;
use crate::access::identity::TokenDigest;
use crate::common::spanned::List;
use crate::common::{keys, text_file};
use crate::config;

pub const TOKEN_FILE: &str = "admin-token";
/// The name under which that token's holder appears in the audit log.
const ADMIN: &str = "admin";
const MIN_TOKEN: usize = 16;
const MAX_FILE: u64 = 1024 * 1024;
/// How long the operators' file is cached.
const CACHE_TTL: Duration = Duration::from_millis(500);
const FORMAT_HINT: &str = "the file is a list of entries, each with `name`, `rights` (a list of view, \
                     approve and manage) and either `token` or `token_sha256` (64 hex digits); or with `group` and `rights`";

#[derive(Default)]
struct TokenTable {
    tokens: Vec<(TokenDigest, Operator)>,
    groups: Vec<(String, RightsGrant)>,
}

pub struct OperatorTokens {
    admin: TokenDigest,
    named: Option<Mutex<OperatorsFile>>,
}

struct OperatorsFile {
    path: PathBuf,
    read_at: Instant,
    tokens: Result<TokenTable, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an operator")]
struct OperatorEntry {
    name: Option<String>,
    group: Option<String>,
    rights: Vec<Right>,
    #[serde(default)]
    roles: List<String>,
    token: Option<String>,
    token_sha256: Option<String>,
}

impl OperatorTokens {
    pub fn open(state_dir: &Path, operators: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = state_dir.join(TOKEN_FILE);
        let admin = admin_token(&path).with_context(|| path.display().to_string())?;
        let named = operators.map(|path| {
            anyhow::Ok(Mutex::new(OperatorsFile {
                tokens: Ok(read_operators(&path)?),
                read_at: Instant::now(),
                path,
            }))
        });
        let named = named.transpose()?;
        Ok(Self { admin, named })
    }

    pub async fn find(&self, token: &str) -> Option<Operator> {
        let digest = TokenDigest::of(token);
        if digest == self.admin {
            let rights = vec![Right::View, Right::Approve, Right::Manage];
            let grants = vec![RightsGrant {
                rights,
                roles: RoleScope::All,
            }];
            return Some(Operator {
                name: ADMIN.into(),
                grants,
            });
        }
        let find =
            |table: &TokenTable| Some(table.tokens.iter().find(|it| it.0 == digest)?.1.clone());
        self.with_table(find).await?
    }

    pub async fn of_groups(&self, groups: &[String]) -> Vec<RightsGrant> {
        let find = |table: &TokenTable| {
            let own = table
                .groups
                .iter()
                .filter(|(name, _)| groups.contains(name));
            own.map(|(_, grant)| grant.clone()).collect()
        };
        self.with_table(find).await.unwrap_or_default()
    }

    async fn with_table<T>(&self, read: impl FnOnce(&TokenTable) -> T) -> Option<T> {
        let mut named = self.named.as_ref()?.lock().await;
        if named.read_at.elapsed() > CACHE_TTL {
            named.reload().await;
        }
        named.tokens.as_ref().ok().map(read)
    }
}

impl OperatorsFile {
    /// A broken file admits nobody, since the edit that broke it may have been meant to remove
    /// someone.
    async fn reload(&mut self) {
        let path = self.path.clone();
        let read = tokio::task::spawn_blocking(move || read_operators(&path)).await;
        let tokens = (read.map_err(Into::into).flatten()).map_err(|error| format!("{error:#}"));
        if let Err(cause) = &tokens
            && self.tokens.as_ref().err() != Some(cause)
        {
            tracing::error!("only the admin token works until this is mended: {cause}");
        }
        (self.tokens, self.read_at) = (tokens, Instant::now());
    }
}

fn admin_token(path: &Path) -> anyhow::Result<TokenDigest> {
    if !path.try_exists()? {
        keys::create(path, &format!("ksa_{}", keys::random_hex::<32>()), 0o600)?;
    }
    checked_digest(&text_file::read(path, MAX_FILE)?)
}

fn read_operators(path: &Path) -> anyhow::Result<TokenTable> {
    let read = || parse_operators(&text_file::read(path, MAX_FILE)?);
    read().with_context(|| format!("--operators {}", path.display()))
}

fn parse_operators(text: &str) -> anyhow::Result<TokenTable> {
    let entries: Vec<OperatorEntry> = config::parse_yaml(text).map_err(|fault| {
        anyhow!(
            "line {}: {} ({FORMAT_HINT})",
            fault.at.line,
            fault.message.trim_end_matches('.')
        )
    })?;
    let (mut tokens, mut names) = (TokenTable::default(), OperatorNames::beside(ADMIN));
    // By number, since a slip of indentation can put a token into the name.
    for (number, entry) in (1..).zip(entries) {
        (entry.add_to(&mut tokens, &mut names))
            .with_context(|| format!("operator number {number}"))?;
    }
    Ok(tokens)
}

impl OperatorEntry {
    fn add_to(self, table: &mut TokenTable, names: &mut OperatorNames) -> anyhow::Result<()> {
        let Self { rights, roles, .. } = self;
        ensure!(!rights.is_empty(), "`rights` is empty");
        ensure!(
            roles.at.is_none() || !roles.items.is_empty(),
            "`roles` is empty; name some, or remove the key to give every role"
        );
        let roles = match roles.at {
            Some(_) => RoleScope::Only(roles.items.into_iter().map(|it| it.value).collect()),
            None => RoleScope::All,
        };
        let grant = RightsGrant { rights, roles };
        let name = match (self.name, self.group) {
            (Some(name), None) => names.add(&name)?,
            (None, Some(group)) if self.token.is_none() && self.token_sha256.is_none() => {
                table.groups.push((group, grant));
                return Ok(());
            }
            _ => bail!("give either `name` and a token, or `group` alone"),
        };
        ensure!(name != ADMIN, "that name is kept for `{TOKEN_FILE}`");
        ensure!(
            !name.starts_with(oidc::NAME_PREFIX),
            "that name is kept for those who sign in by OIDC"
        );
        let digest = match (self.token, self.token_sha256) {
            (Some(token), None) => checked_digest(&token)?,
            // `sha256sum` prints `-` after the digest of its input.
            (None, Some(digest)) => {
                let digits = digest.trim_end_matches([' ', '*', '-']).to_owned();
                TokenDigest::try_from(digits).map_err(anyhow::Error::msg)?
            }
            _ => bail!("give either `token` or `token_sha256`"),
        };
        ensure!(
            digest != TokenDigest::of(""),
            "`token_sha256` is that of an empty token"
        );
        ensure!(
            table.tokens.iter().all(|(known, _)| *known != digest),
            "an earlier entry has the same token"
        );
        let (name, grants) = (name.into(), vec![grant]);
        table.tokens.push((digest, Operator { name, grants }));
        Ok(())
    }
}

fn checked_digest(token: &str) -> anyhow::Result<TokenDigest> {
    let token = token.trim();
    ensure!(
        token.len() >= MIN_TOKEN && token.chars().all(|c| c.is_ascii_graphic()),
        "a token is one word of at least {MIN_TOKEN} ASCII characters"
    );
    Ok(TokenDigest::of(token))
}
