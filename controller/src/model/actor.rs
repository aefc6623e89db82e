//! The typed identity of whoever performs an action.
//!
//! Invariant: the string form is stored, in the audit trail and as the creator of jobs, alerts and
//! work items, so it never changes. A token's name cannot contain `:` or `(`.

use std::{convert::Infallible, fmt, str::FromStr};

use fleetcap_protocol::api::RECORDER_ACTOR_PREFIX;

const CONTROLLER_ACTOR: &str = "(controller)";
const UNKNOWN_ACTOR: &str = "(unknown)";
const TRIGGER_ACTOR_PREFIX: &str = "trigger:";
pub const USER_ACTOR_PREFIX: &str = "user:";
const HOST_ACTOR_PREFIX: &str = "host:";
const JOIN_TOKEN_ACTOR_PREFIX: &str = "join:";

/// Each `String` is the name of the token, user, trigger, recorder or host.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Actor {
    Token(String),
    /// A person who has signed in through OIDC.
    User(String),
    Trigger(String),
    Recorder(String),
    Host(String),
    JoinToken(String),
    Controller,
    /// A caller whose credential is not in the database.
    Anonymous,
}

impl Actor {
    /// A user has one token for each sign-in, whose name is `user:NAME#SUFFIX`.
    pub fn from_token_name(name: &str) -> Self {
        match name.strip_prefix(USER_ACTOR_PREFIX).and_then(|name| name.rsplit_once('#')) {
            Some((user_name, _)) => Self::User(user_name.to_owned()),
            None => Self::Token(name.to_owned()),
        }
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, name) = match self {
            Self::Token(name) => ("", name.as_str()),
            Self::User(name) => (USER_ACTOR_PREFIX, name.as_str()),
            Self::Trigger(name) => (TRIGGER_ACTOR_PREFIX, name.as_str()),
            Self::Recorder(name) => (RECORDER_ACTOR_PREFIX, name.as_str()),
            Self::Host(name) => (HOST_ACTOR_PREFIX, name.as_str()),
            Self::JoinToken(name) => (JOIN_TOKEN_ACTOR_PREFIX, name.as_str()),
            Self::Controller => ("", CONTROLLER_ACTOR),
            Self::Anonymous => ("", UNKNOWN_ACTOR),
        };
        write!(formatter, "{prefix}{name}")
    }
}

impl FromStr for Actor {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let strip_prefix = |prefix: &str| text.strip_prefix(prefix).map(str::to_owned);
        Ok(match text {
            CONTROLLER_ACTOR => Self::Controller,
            UNKNOWN_ACTOR => Self::Anonymous,
            _ => strip_prefix(TRIGGER_ACTOR_PREFIX)
                .map(Self::Trigger)
                .or_else(|| strip_prefix(RECORDER_ACTOR_PREFIX).map(Self::Recorder))
                .or_else(|| strip_prefix(USER_ACTOR_PREFIX).map(Self::User))
                .or_else(|| strip_prefix(HOST_ACTOR_PREFIX).map(Self::Host))
                .or_else(|| strip_prefix(JOIN_TOKEN_ACTOR_PREFIX).map(Self::JoinToken))
                .unwrap_or_else(|| Self::Token(text.to_owned())),
        })
    }
}

impl From<Actor> for String {
    fn from(actor: Actor) -> Self {
        actor.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_strings_round_trip() {
        for (actor, text) in [
            (Actor::Token("ci@example.com".into()), "ci@example.com"),
            (Actor::User("sre@example.com".into()), "user:sre@example.com"),
            (Actor::Trigger("high-cpu".into()), "trigger:high-cpu"),
            (Actor::Recorder("web".into()), "recorder:web"),
            (Actor::Host("web-1".into()), "host:web-1"),
            (Actor::JoinToken("first".into()), "join:first"),
            (Actor::Controller, "(controller)"),
            (Actor::Anonymous, "(unknown)"),
        ] {
            assert_eq!(actor.to_string(), text);
            assert_eq!(text.parse::<Actor>(), Ok(actor));
        }
    }
}
