//! The domain types. Invariant: a value that parsed successfully is valid.

mod artifact;
mod host;
mod ids;
mod job;
mod recipe;
mod secret;
mod selector;
mod units;

pub use artifact::{Artifact, ArtifactName, Digest, Hasher};
pub use host::{
    App, AppGlob, HostName, Labels, ProcessId, Runtime, SwitchState, SwitchStatus, validate_labels,
};
pub use ids::{AlertId, CaptureId, JobId};
pub use job::{ApmStatus, CaptureState, JobState, Phase};
pub use recipe::{
    ALLOW_REBOOT, AppRequirement, Catalog, Overhead, PERFVIEW_PARAM, ParamKind, ParamSpec,
    ParamValue, Params, RESTORE_APM, RecipeSpec,
};
pub use secret::Secret;
pub use selector::Selector;
pub use units::{BootTime, ByteSize, DurationMs, Timestamp};

/// A user-facing message that explains why an input was rejected.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ValidationError(pub String);

/// Returns early with a [`ValidationError`] that has a formatted message.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)*) => {
        return Err($crate::model::ValidationError(format!($($message)*)).into())
    };
}

/// Implements serde and OpenAPI traits as a string, for types with `Display` and `FromStr`.
macro_rules! impl_string_serde {
    ($($name:ty),*) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
        impl utoipa::ToSchema for $name {}
        impl utoipa::PartialSchema for $name {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                <String as utoipa::PartialSchema>::schema()
            }
        }
    )*};
}
pub(crate) use impl_string_serde;

/// Defines an enum whose variants have the same string form in JSON, in SQL and in the CLI.
// `$text` is a `tt`, because utoipa ignores a `literal` fragment in an attribute, and would use
// the variant names instead.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:tt),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant),*
        }
        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
        impl std::str::FromStr for $name {
            type Err = $crate::model::ValidationError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let mut variants = Self::ALL.iter().copied();
                variants.find(|variant| variant.as_str().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
                    let hint = $crate::text::format_suggestion(text, [$($text),*]);
                    $crate::model::ValidationError(format!("unknown value `{text}`; {hint}"))
                })
            }
        }
    };
}
pub(crate) use string_enum;
