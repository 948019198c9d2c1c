//! Operators' names. The audit log says who acted by name alone, so no two may look alike.

use std::collections::HashMap;

use anyhow::{bail, ensure};

use crate::common::text::printable;

const MAX_CHARACTERS: usize = 128;
/// The zero-width non-joiner and joiner, and the emoji selector. Persian, Indic scripts and emoji
/// need them.
const JOINERS: [char; 3] = ['\u{200c}', '\u{200d}', '\u{fe0f}'];
/// Cyrillic and Greek letters that pass for Latin ones in either case, and those Latin ones.
const LOOKALIKES: (&str, &str) = (
    "авеіјкмнорсѕтухһӏԁԛԝαβεζηικμνορτυχ",
    "abeijkmhopcstyxhldqwabezhikmnoptyx",
);

/// The names so far, by their skeletons.
pub struct OperatorNames(HashMap<String, String>);

impl OperatorNames {
    pub fn beside(reserved: &str) -> Self {
        Self(HashMap::from([(skeleton(reserved), reserved.to_owned())]))
    }

    /// Returns the name with plain spaces. One name may come again, for a second token.
    pub fn add(&mut self, typed: &str) -> anyhow::Result<String> {
        ensure!(!typed.contains('\t'), "the name holds a tab");
        let is_space = |c: char| c.is_whitespace() && !c.is_control();
        let name = typed.trim_matches(is_space).replace(is_space, " ");
        let mut previous = ' ';
        let mut visible = name.clone();
        visible.retain(|c| std::mem::replace(&mut previous, c).is_ascii() || !JOINERS.contains(&c));
        ensure!(
            printable(&visible) == visible,
            "the name holds a control character or an invisible one, shown here as an escape"
        );
        let skeleton = skeleton(&visible);
        ensure!(
            !skeleton.is_empty() && name.chars().count() <= MAX_CHARACTERS,
            "a name is 1 to {MAX_CHARACTERS} characters"
        );
        let earlier = self.0.entry(skeleton).or_insert_with(|| name.clone());
        if !earlier.eq_ignore_ascii_case(&name) {
            bail!(
                "the name looks like `{}`, but has other characters",
                printable(earlier)
            );
        }
        Ok(name)
    }
}

/// What remains of a name without the differences that a reader may miss: composed or decomposed
/// accents, letter case, width, spacing and script. UTS #46's mapping removes most of them.
fn skeleton(name: &str) -> String {
    let fold = |word: &str| match idna::domain_to_unicode(word) {
        (mapped, Ok(())) => mapped,
        (_, Err(_)) => word.to_lowercase(),
    };
    let words = name.split_whitespace().map(fold);
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    let latin = |c: char| {
        let mut pairs = LOOKALIKES.0.chars().zip(LOOKALIKES.1.chars());
        pairs.find(|pair| pair.0 == c).map_or(c, |pair| pair.1)
    };
    words.join(" ").chars().map(latin).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_in_any_script_are_accepted() {
        let mut names = OperatorNames::beside("admin");
        let all = "हिन्दी,Noe\u{308},Noe,noe,Noe,Иван,علی\u{200c}رضا,李 明,👩\u{200d}💻,ที่นี่,Admin";
        for name in all.split(',') {
            assert_eq!(names.add(name).unwrap(), name);
        }
        assert_eq!(names.add(" Ann\u{a0}Lee ").unwrap(), "Ann Lee");
    }

    #[test]
    fn lookalikes_and_hidden_characters_are_refused() {
        for (name, words) in [
            ("No\u{eb}", "looks like"),
            ("\u{430}dmin", "looks like `admin`"),
            ("\u{ff41}dmin", "looks like `admin`"),
            ("\u{441}\u{456}", "looks like `ci`"),
            ("a\tb", "a tab"),
            ("a\nb", "control"),
            ("a\u{1b}[2J", "control"),
            ("a\u{202e}b", "invisible"),
            ("ad\u{200d}min", "invisible"),
            ("admin\u{fe0f}", "invisible"),
            (" ", "1 to 128"),
        ] {
            let mut names = OperatorNames::beside("admin");
            names.add("Noe\u{308}").and(names.add("ci")).unwrap();
            let why = names.add(name).unwrap_err().to_string();
            assert!(why.contains(words), "{name:?}: {why}");
        }
        assert!(OperatorNames::beside("admin").add("admin\u{3164}").is_err());
    }
}
