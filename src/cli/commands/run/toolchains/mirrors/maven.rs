//! Maven: the mirrors in `settings.xml`, and the repositories of its profiles.

use serde::{Deserialize, Serialize};

use super::MirrorSettings;

const FILE: &str = ".m2/settings.xml";

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename = "settings", rename_all = "camelCase")]
struct MavenSettings {
    mirrors: MirrorList,
    profiles: Profiles,
    active_profiles: ActiveProfiles,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct MirrorList {
    mirror: Vec<MavenRepository>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Profiles {
    profile: Vec<Profile>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct ActiveProfiles {
    active_profile: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Profile {
    id: String,
    activation: Activation,
    repositories: Repositories,
    plugin_repositories: Repositories,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Activation {
    #[serde(skip_serializing_if = "Option::is_none")]
    active_by_default: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Repositories {
    repository: Vec<MavenRepository>,
    plugin_repository: Vec<MavenRepository>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct MavenRepository {
    id: String,
    url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    mirror_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    releases: Option<RepositoryPolicy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshots: Option<RepositoryPolicy>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct RepositoryPolicy {
    #[serde(skip_serializing_if = "Option::is_none")]
    enabled: Option<String>,
}

pub fn copy(mirrors: &mut MirrorSettings) {
    let files = mirrors.additions.files.len();
    mirrors.copy_file(&mirrors.home.join(FILE), FILE, settings);
    // Java takes home from the user database, not from HOME. Maven splits this variable at spaces.
    let home = mirrors.home.to_str();
    if let Some(home) = home.filter(|home| !home.contains(char::is_whitespace))
        && mirrors.additions.files.len() > files
    {
        let option = format!("-Duser.home={home}");
        (mirrors.additions.variables).push(("MAVEN_OPTS".into(), option));
    }
}

fn settings(mirrors: &mut MirrorSettings, text: &str) -> Option<String> {
    let settings = quick_xml::de::from_str::<MavenSettings>(text).ok();
    let mut settings = settings.or_else(|| mirrors.unreadable("not Maven's settings in XML"))?;
    let mut any_left = |repositories: &mut Vec<MavenRepository>| {
        repositories.retain_mut(|one| {
            let url = mirrors.safe_url(&one.url);
            url.map(|url| one.url = url).is_some()
        });
        !repositories.is_empty()
    };
    let has_mirror = any_left(&mut settings.mirrors.mirror);
    let profiles = &mut settings.profiles.profile;
    profiles.retain_mut(|profile| {
        any_left(&mut profile.repositories.repository)
            | any_left(&mut profile.plugin_repositories.plugin_repository)
    });
    for profile in profiles.iter_mut() {
        // Maven ignores these misplaced entries, and their URLs were not filtered above.
        profile.repositories.plugin_repository.clear();
        profile.plugin_repositories.repository.clear();
    }
    let is_kept = |id: &String| profiles.iter().any(|p| p.id.trim() == id.trim());
    settings.active_profiles.active_profile.retain(is_kept);
    if !has_mirror && profiles.is_empty() {
        return None;
    }
    let text = quick_xml::se::to_string(&settings).ok()? + "\n";
    (!(mirrors.holds_secret)(&text)).then_some(text)
}
