//! The headers of commits and tags.

use crate::protocols::git_ids::ObjectId;

/// The unread part of a commit or tag.
struct Headers<'a>(&'a [u8]);

impl<'a> Headers<'a> {
    /// Takes the next line if it has this name, and returns its value.
    fn take(&mut self, name: &str) -> Option<&'a [u8]> {
        let rest = self.0.strip_prefix(name.as_bytes())?.strip_prefix(b" ")?;
        let (value, rest) = rest.split_at(memchr::memchr(b'\n', rest)?);
        self.0 = rest.get(1..)?;
        Some(value)
    }

    /// Like git, this takes for parents only the lines that directly follow the tree.
    fn take_tree_and_parents(&mut self) -> Option<(ObjectId, Vec<ObjectId>)> {
        let tree = ObjectId::from_hex(self.take("tree")?)?;
        let is_like_tree = |id: &ObjectId| id.as_bytes().len() == tree.as_bytes().len();
        let parents = std::iter::from_fn(|| self.take("parent"));
        let parents = parents.map(|id| ObjectId::from_hex(id).filter(is_like_tree));
        Some((tree, parents.collect::<Option<_>>()?))
    }

    /// `NAME <EMAIL> SECONDS +ZONE`.
    fn take_identity(&mut self, name: &str) -> Option<()> {
        let mut words = self.take(name)?.rsplitn(3, |&byte| byte == b' ');
        let is_number = |text: &[u8]| !text.is_empty() && text.iter().all(u8::is_ascii_digit);
        let (zone, seconds, person) = (words.next()?, words.next()?, words.next()?);
        let is_zone = matches!(zone, [b'+' | b'-', digits @ ..] if is_number(digits));
        (is_zone && is_number(seconds) && person.contains(&b'<') && person.ends_with(b">"))
            .then_some(())
    }
}

/// `None` if the commit is malformed.
pub fn parents(commit: &[u8]) -> Option<Vec<ObjectId>> {
    Some(Headers(commit).take_tree_and_parents()?.1)
}

/// Text that parses as a commit or a tag, and so may be signed.
pub struct SignableObject<'a> {
    content: &'a [u8],
    pub kind: &'static str,
    /// A commit's tree, or the object that a tag names.
    pub target: ObjectId,
    pub parents: Vec<ObjectId>,
}

impl<'a> SignableObject<'a> {
    pub fn parse(content: &'a [u8]) -> Option<Self> {
        let mut headers = Headers(content);
        let (kind, (target, parents)) = if let Some(object) = headers.take("object") {
            let kind = headers.take("type")?;
            matches!(kind, b"commit" | b"tree" | b"blob" | b"tag").then_some(())?;
            headers.take("tag").filter(|name| !name.is_empty())?;
            headers.take_identity("tagger")?;
            ("tag", (ObjectId::from_hex(object)?, Vec::new()))
        } else {
            let links = headers.take_tree_and_parents()?;
            headers.take_identity("author")?;
            headers.take_identity("committer")?;
            ("commit", links)
        };
        // Further headers, such as `encoding` and `mergetag`, end at an empty line.
        let has_message =
            headers.0.starts_with(b"\n") || memchr::memmem::find(headers.0, b"\n\n").is_some();
        (has_message && !content.contains(&0)).then_some(Self {
            content,
            kind,
            target,
            parents,
        })
    }

    pub fn content(&self) -> &'a [u8] {
        self.content
    }
}
