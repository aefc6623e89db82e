//! Verifies an ID token, as in section 3.1.3.7 of OpenID Connect Core, and reads its claims.

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleetcap_protocol::{
    model::{Digest, Secret},
    text::{sanitize_text, truncate_text},
};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, errors::ErrorKind, jwk::Jwk};
use serde::Deserialize;
use serde_json::{Map, Value};

const MAX_NAME_BYTES: usize = 254;

type Claims = Map<String, Value>;

/// The keys are parsed one by one, so that a key of an unknown type does not hide the others.
#[derive(Deserialize)]
pub(super) struct KeySet {
    keys: Vec<Value>,
}

pub(super) struct IdTokenVerifier<'a> {
    pub issuer: &'a str,
    pub client_id: &'a str,
    pub nonce: Secret,
    pub key_set: KeySet,
}

impl IdTokenVerifier<'_> {
    pub fn verify_token(&self, id_token: &str) -> Result<Claims> {
        let header = jsonwebtoken::decode_header(id_token).context("the ID token is malformed")?;
        ensure!(
            header.alg.family() != AlgorithmFamily::Hmac,
            "the ID token is signed with {:?}; configure the provider to use a public key",
            header.alg
        );
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[self.issuer]);
        validation.set_audience(&[self.client_id]);
        validation.set_required_spec_claims(&["aud", "exp", "iss", "sub"]);
        validation.validate_nbf = true;
        let keys = self.key_set.keys.iter().filter_map(|key| Jwk::deserialize(key).ok());
        let results = keys
            .filter(|key| header.kid.is_none() || key.common.key_id == header.kid)
            .filter_map(|key| DecodingKey::from_jwk(&key).ok())
            .filter(|key| key.family() == header.alg.family())
            .map(|key| jsonwebtoken::decode::<Claims>(id_token, &key, &validation));
        let mut results = results.filter(|result| {
            !result.as_ref().is_err_and(|error| *error.kind() == ErrorKind::InvalidSignature)
        });
        let result = results.next().context("none of the provider's keys signed the ID token")?;
        let claims = result.map_err(|error| self.describe_error(&error))?.claims;
        let nonce = claims.get("nonce").and_then(Value::as_str).map(Secret::new);
        ensure!(
            nonce.as_ref() == Some(&self.nonce),
            "the ID token has the nonce of another sign-in"
        );
        let has_other_audience = claims["aud"].as_array().is_some_and(|list| list.len() > 1);
        ensure!(
            claims.get("azp").map_or(!has_other_audience, |party| party == self.client_id),
            "the ID token was issued to another client than `{}`",
            self.client_id
        );
        Ok(claims)
    }

    fn describe_error(&self, error: &jsonwebtoken::errors::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::ExpiredSignature => anyhow!("the ID token has expired; check the clocks"),
            ErrorKind::InvalidAudience => {
                anyhow!("the ID token's audience is not `{}`", self.client_id)
            }
            ErrorKind::InvalidIssuer => anyhow!("the ID token's issuer is not `{}`", self.issuer),
            _ => anyhow!("the ID token is invalid: {error}"),
        }
    }
}

/// A person whom the provider has authenticated.
pub struct Identity {
    pub name: String,
    /// The provider's permanent identifier. A name can be changed or reassigned.
    pub subject: String,
    pub owner_id: String,
    pub groups: Vec<String>,
}

impl Identity {
    pub(super) fn from_claims(
        claims: &Claims,
        name_claim: Option<&str>,
        groups_claim: &str,
    ) -> Result<Self> {
        let get_text =
            |name| find_claim(claims, name)?.as_str().filter(|text| !text.trim().is_empty());
        let subject = get_text("sub").context("the claim `sub` is empty")?;
        let is_false = |value: &Value| value == false || value == "false";
        let is_unverified = claims.get("email_verified").is_some_and(is_false);
        let name = match name_claim {
            Some("email") if is_unverified => {
                bail!("the provider has not verified the email address")
            }
            Some(claim) => {
                get_text(claim).with_context(|| format!("there is no claim `{claim}`"))?
            }
            // Such a user could otherwise choose a colleague's address as either claim.
            None if is_unverified => {
                get_text("preferred_username").filter(|name| !name.contains('@')).unwrap_or(subject)
            }
            None => get_text("email").or_else(|| get_text("preferred_username")).unwrap_or(subject),
        };
        let groups = match find_claim(claims, groups_claim) {
            Some(Value::Array(groups)) => groups.iter().collect(),
            group => Vec::from_iter(group),
        };
        let to_line = |text: &str| {
            truncate_text(&sanitize_text(text.trim()), MAX_NAME_BYTES).replace(['\n', '\t'], " ")
        };
        let identity = format!("{} {subject}", get_text("iss").unwrap_or_default());
        Ok(Self {
            name: to_line(name),
            subject: to_line(subject),
            owner_id: Digest::from_content(identity.as_bytes()).to_string(),
            groups: groups.into_iter().filter_map(Value::as_str).map(str::to_owned).collect(),
        })
    }
}

/// `name` is a claim's name, which may be a URL, or else a path with dots.
pub(super) fn find_claim<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| {
        let (parent, rest) = name.split_once('.')?;
        find_claim(claims.get(parent)?.as_object()?, rest)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unverified_address_is_never_the_name() {
        let claims = json!({
            "sub": "42", "email": "sre@example.com", "email_verified": false,
            "preferred_username": "sre@example.com", "realm_access": { "roles": ["ops"] },
        });
        let parse = |name_claim| {
            Identity::from_claims(claims.as_object().unwrap(), name_claim, "realm_access.roles")
        };

        let identity = parse(None).unwrap();

        assert_eq!((identity.name.as_str(), identity.groups), ("42", vec!["ops".to_owned()]));
        assert!(parse(Some("email")).is_err());
    }
}
