//! Single sign-on with OpenID Connect: the authorization code flow, with PKCE.
//!
//! Invariant: an ID token is accepted only from the provider's token endpoint, never from a client.
//! Invariant: the signing keys are fetched for each sign-in, so a rotation takes effect immediately.

mod claims;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fleetcap_common::setup::{build_https_client, read_text};
use fleetcap_protocol::model::{DurationMs, Secret};
use moka::future::Cache;
use oauth2::{
    AuthType, AuthUrl, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointNotSet,
    EndpointSet, ExtraTokenFields, HttpRequest, HttpResponse, PkceCodeChallenge, PkceCodeVerifier,
    RedirectUrl, Scope, StandardRevocableToken, StandardTokenResponse, TokenResponse, TokenUrl,
    basic::{
        BasicErrorResponse, BasicRevocationErrorResponse, BasicTokenIntrospectionResponse,
        BasicTokenType,
    },
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use url::{Host, Url};

pub use self::claims::Identity;
use self::claims::{IdTokenVerifier, find_claim};
use crate::{
    model::Permissions,
    settings::{GroupMapping, OidcSettings},
};

pub const CALLBACK_PATH: &str = "/oidc/callback";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const METADATA_TTL: Duration = Duration::from_secs(300);
const DEFAULT_TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(12 * 3600);
const MAX_TOKEN_LIFETIME: DurationMs = DurationMs::from_secs(30 * 86_400);

type OAuthClient = oauth2::Client<
    BasicErrorResponse,
    StandardTokenResponse<IdTokenField, BasicTokenType>,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointSet,
>;

#[derive(Debug, Serialize, Deserialize)]
struct IdTokenField {
    id_token: Secret,
}

impl ExtraTokenFields for IdTokenField {}

#[derive(Deserialize)]
struct ProviderMetadata {
    issuer: String,
    authorization_endpoint: Url,
    token_endpoint: Url,
    jwks_uri: Url,
    userinfo_endpoint: Option<Url>,
    scopes_supported: Option<Vec<String>>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

/// The secret of one sign-in, which only its browser has. The other values are derived from it.
#[derive(Serialize, Deserialize)]
pub struct SignInSecret(Secret);

impl SignInSecret {
    pub fn random() -> Self {
        Self(Secret::random())
    }

    pub fn derive_state(&self) -> Secret {
        self.derive_value("state")
    }

    pub fn derive_nonce(&self) -> Secret {
        self.derive_value("nonce")
    }

    fn derive_verifier(&self) -> PkceCodeVerifier {
        PkceCodeVerifier::new(self.derive_value("verifier").expose().to_owned())
    }

    fn derive_value(&self, purpose: &str) -> Secret {
        Secret::new(Secret::new(format!("{purpose} {}", self.0.expose())).digest().to_string())
    }
}

pub struct OidcProvider {
    settings: OidcSettings,
    client_secret: Option<ClientSecret>,
    redirect_url: RedirectUrl,
    http: reqwest::Client,
    metadata_cache: Cache<(), Arc<ProviderMetadata>>,
}

impl OidcProvider {
    /// Validates `settings`. It makes no request, so the controller starts while the provider is down.
    pub fn new(settings: &OidcSettings, public_url: &str) -> Result<Self> {
        require_secure_url(&settings.issuer.trim().parse().context("`issuer` is not a URL")?)?;
        ensure!(!settings.groups.is_empty(), "no user could sign in; add `[[oidc.groups]]`");
        for group in &settings.groups {
            let result = group.to_permissions().validate_scope();
            result.with_context(|| format!("in the group `{}`", group.name))?;
        }
        let client_secret = match (&settings.client_secret, &settings.client_secret_file) {
            (Some(_), Some(_)) => bail!("set only one of `client_secret` and `client_secret_file`"),
            (None, Some(file)) => Some(read_text(file)?),
            (secret, None) => secret.as_ref().map(|secret| secret.expose().to_owned()),
        };
        let ca = settings.ca_file.as_deref().map(read_text).transpose()?;
        let http = build_https_client(ca.as_deref()).context("in `ca_file`")?;
        let provider = Self {
            settings: settings.clone(),
            client_secret: client_secret.map(|secret| ClientSecret::new(secret.trim().to_owned())),
            redirect_url: RedirectUrl::new(format!("{public_url}{CALLBACK_PATH}"))?,
            http: http.https_only(false).timeout(REQUEST_TIMEOUT).build()?,
            metadata_cache: Cache::builder().time_to_live(METADATA_TTL).build(),
        };
        let lifetime = provider.get_token_lifetime();
        ensure!(
            DurationMs::ZERO < lifetime && lifetime <= MAX_TOKEN_LIFETIME,
            "`token_lifetime` must be over 0s and at most {MAX_TOKEN_LIFETIME}, got {lifetime}"
        );
        Ok(provider)
    }

    pub fn get_token_lifetime(&self) -> DurationMs {
        self.settings.token_lifetime.unwrap_or(DEFAULT_TOKEN_LIFETIME)
    }

    /// Returns the mapping with the highest role, preferring an unscoped one, and then the first.
    pub fn find_mapping(&self, groups: &[String]) -> Option<&GroupMapping> {
        let mappings = self.settings.groups.iter().filter(|group| groups.contains(&group.name));
        let get_rank = |permissions: Permissions| (permissions.role, !permissions.is_scoped());
        mappings.rev().max_by_key(|mapping| get_rank(mapping.to_permissions()))
    }

    pub async fn build_authorization_url(&self, secret: &SignInSecret) -> Result<Url> {
        let metadata = self.get_metadata().await?;
        let scopes = self.settings.scopes.clone().unwrap_or_else(|| {
            let mut scopes = ["email", "profile", "groups"].map(str::to_owned).to_vec();
            scopes.retain(|scope| match &metadata.scopes_supported {
                Some(supported_scopes) => supported_scopes.contains(scope),
                None => scope != "groups",
            });
            scopes
        });
        let challenge = PkceCodeChallenge::from_code_verifier_sha256(&secret.derive_verifier());
        let (url, _) = (self.build_client(&metadata))
            .authorize_url(|| CsrfToken::new(secret.derive_state().expose().to_owned()))
            .add_scope(Scope::new("openid".to_owned()))
            .add_scopes(scopes.into_iter().filter(|scope| scope != "openid").map(Scope::new))
            .add_extra_param("nonce", secret.derive_nonce().expose())
            .set_pkce_challenge(challenge)
            .url();
        Ok(url)
    }

    /// Exchanges the authorization `code`, and verifies the ID token.
    pub async fn verify_code(&self, code: String, secret: &SignInSecret) -> Result<Identity> {
        let metadata = self.get_metadata().await?;
        let http = self.http.clone();
        let response = (self.build_client(&metadata))
            .exchange_code(AuthorizationCode::new(code))
            .set_pkce_verifier(secret.derive_verifier())
            .request_async(&move |request| send_request(http.clone(), request))
            .await
            .context("the provider did not accept the authorization code")?;
        let verifier = IdTokenVerifier {
            issuer: &metadata.issuer,
            client_id: self.settings.client_id.trim(),
            nonce: secret.derive_nonce(),
            key_set: fetch_json(self.http.get(metadata.jwks_uri.clone())).await?,
        };
        let mut claims = verifier.verify_token(response.extra_fields().id_token.expose())?;
        // A provider may put the claims of a scope only in its UserInfo response.
        let groups_claim = self.settings.groups_claim.as_deref().unwrap_or("groups");
        let name_claim = self.settings.name_claim.as_deref();
        let required_claims = [groups_claim, name_claim.unwrap_or("email")];
        if required_claims.iter().any(|name| find_claim(&claims, name).is_none())
            && let Some(url) = metadata.userinfo_endpoint.clone()
        {
            let request = self.http.get(url).bearer_auth(response.access_token().secret());
            let user_info: serde_json::Map<String, Value> = fetch_json(request).await?;
            ensure!(
                user_info.get("sub") == claims.get("sub"),
                "the UserInfo response is about another subject than the ID token"
            );
            claims = user_info.into_iter().chain(claims).collect();
        }
        Identity::from_claims(&claims, name_claim, groups_claim)
    }

    async fn get_metadata(&self) -> Result<Arc<ProviderMetadata>> {
        let result = self.metadata_cache.try_get_with((), self.fetch_metadata()).await;
        result.map_err(|error| anyhow!("{error:#}"))
    }

    async fn fetch_metadata(&self) -> Result<Arc<ProviderMetadata>> {
        let issuer = self.settings.issuer.trim().trim_end_matches('/');
        let request = self.http.get(format!("{issuer}/.well-known/openid-configuration"));
        let metadata: ProviderMetadata = fetch_json(request).await?;
        ensure!(
            metadata.issuer.trim_end_matches('/') == issuer,
            "the provider's issuer is `{}`, but `oidc.issuer` is `{issuer}`",
            metadata.issuer
        );
        [&metadata.authorization_endpoint, &metadata.token_endpoint, &metadata.jwks_uri]
            .into_iter()
            .chain(&metadata.userinfo_endpoint)
            .try_for_each(require_secure_url)?;
        Ok(Arc::new(metadata))
    }

    fn build_client(&self, metadata: &ProviderMetadata) -> OAuthClient {
        let supports_basic = (metadata.token_endpoint_auth_methods_supported.as_ref())
            .is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
        let client = oauth2::Client::new(ClientId::new(self.settings.client_id.trim().to_owned()))
            .set_auth_uri(AuthUrl::from_url(metadata.authorization_endpoint.clone()))
            .set_token_uri(TokenUrl::from_url(metadata.token_endpoint.clone()))
            .set_redirect_uri(self.redirect_url.clone())
            .set_auth_type(if supports_basic {
                AuthType::BasicAuth
            } else {
                AuthType::RequestBody
            });
        match self.client_secret.clone() {
            Some(secret) => client.set_client_secret(secret),
            None => client,
        }
    }
}

fn require_secure_url(url: &Url) -> Result<()> {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    ensure!(
        url.scheme() == "https" || url.scheme() == "http" && is_loopback,
        "the provider's URL {url} must use HTTPS, unless it is a loopback address"
    );
    Ok(())
}

async fn fetch_json<T: DeserializeOwned>(request: reqwest::RequestBuilder) -> Result<T> {
    Ok(request.send().await?.error_for_status()?.json().await?)
}

async fn send_request(
    http: reqwest::Client,
    request: HttpRequest,
) -> reqwest::Result<HttpResponse> {
    let response = http.execute(request.try_into()?).await?;
    let mut result = HttpResponse::default();
    (*result.status_mut(), *result.headers_mut()) = (response.status(), response.headers().clone());
    *result.body_mut() = response.bytes().await?.into();
    Ok(result)
}
