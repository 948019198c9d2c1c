//! A service's `inject` as it is written.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use crate::common::spanned::{Spanned, present};

/// The word `bearer`, or a place with its options.
pub struct InjectSyntax(pub PlaceSyntax);

/// One place for a secret. With `secret` alone, it is `Authorization: Bearer SECRET`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename = "InjectPlace", default, deny_unknown_fields)]
pub struct PlaceSyntax {
    #[serde(deserialize_with = "present")]
    #[schemars(skip)]
    pub bearer: Option<()>,
    /// The secret is the value of the header with this name.
    pub header: Option<String>,
    /// With `header`: text that goes before the secret, such as "Bot ".
    pub prefix: Option<String>,
    /// Basic authentication.
    pub basic: Option<BasicSyntax>,
    /// The secret is the value of the query parameter with this name.
    pub query: Option<String>,
    /// Sign the request for AWS. The secret's source is `aws`.
    pub sigv4: Option<Sigv4Syntax>,
    /// The secret replaces one segment of the path.
    pub path: Option<PathSegmentSyntax>,
    /// The secret is the value of the form field with this name.
    pub form: Option<String>,
    /// The secret is the value at this JSON Pointer in the body.
    pub json: Option<String>,
    /// The secret for this place. Default: the service's.
    pub secret: Option<Spanned<String>>,
}

#[derive(JsonSchema)]
#[schemars(untagged, rename = "Basic")]
pub enum BasicSyntax {
    /// The user name. The secret is the password.
    User(String),
    Long(LongBasicSyntax),
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "LongBasic", deny_unknown_fields)]
pub struct LongBasicSyntax {
    /// Which part the secret is. Default: password.
    pub secret_in: Option<BasicPartSyntax>,
    /// The user name, where the secret is the password.
    pub user: Option<String>,
    /// In place of `user`: another of the secret's `fields`, which holds the user name.
    pub user_field: Option<String>,
    /// The password, where the secret is the user name. Default: empty.
    pub password: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename = "BasicPart", rename_all = "snake_case")]
pub enum BasicPartSyntax {
    /// The secret is the user name.
    User,
    /// The secret is the password.
    Password,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "Sigv4", deny_unknown_fields)]
pub struct Sigv4Syntax {
    /// The name that AWS signs this service by, such as s3.
    pub service: String,
    /// Such as eu-west-1.
    pub region: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename = "PathSegment", deny_unknown_fields)]
pub struct PathSegmentSyntax {
    /// Which segment, counted from 1.
    pub segment: usize,
    /// Text that stays before the secret, as `bot` does in `/botTOKEN/`.
    #[serde(default)]
    pub prefix: String,
}

impl JsonSchema for InjectSyntax {
    fn schema_name() -> Cow<'static, str> {
        "Inject".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let bearer = json_schema!({
            "const": "bearer",
            "description": "`Authorization: Bearer SECRET`.",
        });
        json_schema!({ "anyOf": [bearer, generator.subschema_for::<PlaceSyntax>()] })
    }
}

impl<'de> Deserialize<'de> for InjectSyntax {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(InjectVisitor).map(Self)
    }
}

struct InjectVisitor;

impl<'de> Visitor<'de> for InjectVisitor {
    type Value = PlaceSyntax;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("`bearer`, or a place such as `{ header: X-Api-Key }`")
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<PlaceSyntax, E> {
        const PLACES: &[&str] = &[
            "bearer", "header", "basic", "query", "sigv4", "path", "form", "json",
        ];
        match word {
            "bearer" => Ok(PlaceSyntax {
                bearer: Some(()),
                ..PlaceSyntax::default()
            }),
            _ if PLACES.contains(&word) => Err(E::invalid_type(Unexpected::UnitVariant, &self)),
            _ => Err(E::unknown_variant(word, PLACES)),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<PlaceSyntax, A::Error> {
        PlaceSyntax::deserialize(MapAccessDeserializer::new(map))
    }
}

impl<'de> Deserialize<'de> for BasicSyntax {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct("Basic", BasicVisitor)
    }
}

struct BasicVisitor;

impl<'de> Visitor<'de> for BasicVisitor {
    type Value = BasicSyntax;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a user name, or `{ secret_in: user }`")
    }

    fn visit_str<E>(self, user: &str) -> Result<BasicSyntax, E> {
        Ok(BasicSyntax::User(user.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<BasicSyntax, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(BasicSyntax::Long)
    }
}
