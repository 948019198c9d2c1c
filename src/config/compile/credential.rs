//! Compiles a service's `secret` and `inject`: which secrets its requests carry, and where.

use http::header::AUTHORIZATION;

use super::{CompileContext, FileKind, postgres, secrets};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text::json_pointer;
use crate::config::settings::{
    BasicPartSyntax, BasicSyntax, PathSegmentSyntax, PlaceSyntax, ServiceSyntax, Sigv4Syntax,
};
use crate::config::values;
use crate::policy::{BasicAuth, Credential, Inject, Injection};

const MAX_PLACES: usize = 16;

pub fn compile(
    typed: &ServiceSyntax,
    context: &mut CompileContext,
) -> Result<Option<Credential>, Diagnostic> {
    if let Some(database) = &typed.postgres {
        return match context.kind {
            FileKind::Boundary => Ok(None),
            _ => postgres::credential(typed, database, context).map(Some),
        };
    }
    let Some(list) = &typed.inject else {
        let bearer = (typed.secret.as_ref()).map(|name| injection(name, Inject::Bearer, context));
        return Ok(bearer.transpose()?.map(|it| Credential::new(vec![it])));
    };
    if !(1..=MAX_PLACES).contains(&list.items.len()) {
        return Err(list.error("`inject` lists from 1 to 16 places"));
    }
    let mut injections = Vec::<Injection>::new();
    for entry in &list.items {
        // An entry from a preset has no line in the policy.
        let at = if list.items.len() == 1 {
            list.at
        } else {
            entry.at
        };
        let name = (entry.0.secret.as_ref()).or(typed.secret.as_ref());
        let name = name.ok_or_else(|| at.error("`inject` needs a `secret` beside it"))?;
        let inject = place(&entry.0).map_err(|why| at.error(why))?;
        if let Some(why) = (injections.iter()).find_map(|other| conflict(&other.inject, &inject)) {
            return Err(at.error(why));
        }
        injections.push(injection(name, inject, context)?);
    }
    if let Some(unsent) = &typed.secret
        && list.items.iter().all(|entry| entry.0.secret.is_some())
    {
        return Err(unsent.error("every place in `inject` names its own secret, so remove this"));
    }
    let credential = Credential::new(injections);
    let parts = Vec::from_iter(credential.secrets().map(|name| &**name));
    list.read(|_| secrets::leases::check_one_lease(context.secrets, &parts))?;
    Ok(Some(credential))
}

fn injection(
    name: &Spanned<String>,
    inject: Inject,
    context: &mut CompileContext,
) -> Result<Injection, Diagnostic> {
    let (secret, spec) = context.single_secret(name)?;
    let why = match (&inject, spec.is_aws()) {
        (Inject::Sigv4 { .. }, false) => "`sigv4` needs a secret whose source is `aws`",
        (Inject::Sigv4 { .. }, true) => return Ok(Injection { secret, inject }),
        (_, true) => {
            "an `aws` secret signs requests; add `inject: { sigv4: { service: S, region: R } }`"
        }
        (Inject::Basic(BasicAuth::UserField(field)), _)
            if !spec.fields.iter().any(|it| **it == **field) =>
        {
            "this secret's `fields` do not list the `user_field`"
        }
        _ => return Ok(Injection { secret, inject }),
    };
    Err(name.error(why))
}

fn place(typed: &PlaceSyntax) -> Result<Inject, &'static str> {
    if typed.prefix.is_some() && typed.header.is_none() {
        return Err(
            "`prefix` goes with `header`, as in `{ header: Authorization, prefix: \"Bot \" }`",
        );
    }
    let given = [
        typed.bearer.map(|()| Ok(Inject::Bearer)),
        (typed.header.as_ref()).map(|name| header(name, typed.prefix.as_deref().unwrap_or(""))),
        typed.basic.as_ref().map(|it| basic(it).map(Inject::Basic)),
        (typed.query.as_ref())
            .map(|name| values::parameter(name).map(|name| Inject::Query { name: name.into() })),
        typed.sigv4.as_ref().map(sigv4),
        typed.path.as_ref().map(path),
        (typed.form.as_ref())
            .map(|name| values::parameter(name).map(|name| Inject::Form { name: name.into() })),
        (typed.json.as_ref())
            .map(|text| json_pointer(text).map(|it| Inject::Json { pointer: it.into() })),
    ];
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(inject), None) => inject,
        (Some(_), Some(_)) => Err("an entry has one place; for several, make `inject` a list"),
        (None, _) if typed.secret.is_some() => Ok(Inject::Bearer),
        (None, _) => Err("name a place, as in `{ header: X-Api-Key }`"),
    }
}

fn header(spelling: &str, prefix: &str) -> Result<Inject, &'static str> {
    let name = values::header(spelling)?;
    if prefix.starts_with(' ') || !prefix.bytes().all(|b| b == b' ' || b.is_ascii_graphic()) {
        return Err("a `prefix` is printable ASCII, and does not start with a space");
    }
    let is_word = !prefix.is_empty() && prefix.bytes().all(|b| b.is_ascii_alphabetic());
    if name == AUTHORIZATION && is_word {
        return Err("a scheme needs a space after it, inside quotes, as in `prefix: \"Bot \"`");
    }
    Ok(Inject::Header {
        name,
        spelling: spelling.into(),
        prefix: prefix.into(),
    })
}

fn basic(typed: &BasicSyntax) -> Result<BasicAuth, &'static str> {
    let with_user = |user: &str| match user.contains(|c: char| c == ':' || c.is_control()) {
        true => Err("`basic` takes a user name alone; the secret is the password"),
        false => Ok(BasicAuth::User(user.into())),
    };
    let typed = match typed {
        BasicSyntax::User(user) => return with_user(user),
        BasicSyntax::Long(typed) => typed,
    };
    let is_user = typed.secret_in == Some(BasicPartSyntax::User);
    match (
        is_user,
        &typed.user,
        &typed.user_field,
        typed.password.as_deref(),
    ) {
        (true, None, None, password) => match password.unwrap_or_default() {
            text if text.contains(char::is_control) => Err("a `password` is one line of text"),
            text => Ok(BasicAuth::Password(text.into())),
        },
        (true, ..) => Err("with `secret_in: user` the secret is the user name, so give no other"),
        (false, Some(user), None, None) => with_user(user),
        (false, None, Some(field), None) => Ok(BasicAuth::UserField(field.as_str().into())),
        (false, ..) => {
            Err("give one of `user` and `user_field`, or else `secret_in: user` and any `password`")
        }
    }
}

fn sigv4(Sigv4Syntax { service, region }: &Sigv4Syntax) -> Result<Inject, &'static str> {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b"-_.".contains(&b);
    if [service, region]
        .iter()
        .any(|text| text.is_empty() || !text.bytes().all(valid))
    {
        return Err("`sigv4` takes plain names, as in `{ service: s3, region: eu-west-1 }`");
    }
    Ok(Inject::Sigv4 {
        service: service.as_str().into(),
        region: region.as_str().into(),
    })
}

fn path(PathSegmentSyntax { segment, prefix }: &PathSegmentSyntax) -> Result<Inject, &'static str> {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b"-_.~:@=".contains(&b);
    if *segment == 0 {
        return Err("segments are counted from 1");
    }
    if !prefix.bytes().all(plain) {
        return Err("a `prefix` may hold only letters, digits and `-_.~:@=`");
    }
    Ok(Inject::Path {
        segment: *segment,
        prefix: prefix.as_str().into(),
    })
}

/// Why one request cannot carry both, if so.
fn conflict(one: &Inject, other: &Inject) -> Option<&'static str> {
    use Inject::{Form, Json, Path, Query, Sigv4};
    let is_inside =
        |inner: &str, outer: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
    let is_same = match (one, other) {
        (Form { .. }, Json { .. }) | (Json { .. }, Form { .. }) => {
            return Some("a body is a form or JSON, not both");
        }
        (Sigv4 { .. }, Form { .. } | Json { .. }) | (Form { .. } | Json { .. }, Sigv4 { .. }) => {
            return Some("`sigv4` signs the body as it came, so no secret can go in it");
        }
        (Query { name: a }, Query { name: b }) | (Form { name: a }, Form { name: b }) => {
            a.eq_ignore_ascii_case(b)
        }
        (Json { pointer: a }, Json { pointer: b }) => is_inside(a, b) || is_inside(b, a),
        (Path { segment: a, .. }, Path { segment: b, .. }) => a == b,
        _ => one.header().is_some() && one.header() == other.header(),
    };
    is_same.then_some("an earlier entry of `inject` fills the same place")
}
