//! Parses IIS's pools from `applicationHost.config`, and builds `appcmd` arguments to edit them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use fleetcap_protocol::model::Digest;
use roxmltree::{Document, Node};

use super::profiler::{self, Variables};

/// Settings of a pool, where `None` is "absent". A name with a dot is an attribute, like
/// `processModel.loadUserProfile`. Any other name is an environment variable.
pub type PoolValues = BTreeMap<String, Option<String>>;

#[derive(Debug, Clone)]
pub struct PoolConfig {
    pub name: String,
    explicit: PoolSettings,
    defaults: PoolSettings,
}

#[derive(Debug, Clone, Default)]
struct PoolSettings {
    attributes: BTreeMap<String, String>,
    /// `None` if there is no `environmentVariables` element.
    variables: Option<Variables>,
}

#[derive(Debug, PartialEq)]
pub struct PoolIdentity {
    pub name: String,
    /// `None` for a custom account, which must be looked up.
    pub sid: Option<String>,
}

pub fn parse_pools(text: &str) -> Result<Vec<PoolConfig>> {
    let document = Document::parse(text)?;
    let pools = document.descendants().find(|node| node.has_tag_name("applicationPools"));
    let pools = pools.context("the file has no applicationPools element")?;
    let defaults = pools.children().find(|node| node.has_tag_name("applicationPoolDefaults"));
    let defaults = defaults.map(PoolSettings::from_node).unwrap_or_default();
    let parse_pool = |node: Node| {
        let name = node.attribute("name").filter(|_| node.has_tag_name("add"))?.to_owned();
        Some(PoolConfig {
            name,
            explicit: PoolSettings::from_node(node),
            defaults: defaults.clone(),
        })
    };
    Ok(pools.children().filter_map(parse_pool).collect())
}

/// Returns whether `redirection`, the text of `redirection.config`, enables a shared configuration.
pub fn is_shared(redirection: &str) -> Result<bool> {
    let document = Document::parse(redirection)?;
    let node = document.descendants().find(|node| node.has_tag_name("configurationRedirection"));
    Ok(node.and_then(|node| node.attribute("enabled")).is_some_and(is_true))
}

/// Whether `name`, a key of [`PoolValues`], is an attribute and not a variable.
pub fn is_attribute(name: &str) -> bool {
    name.contains('.')
}

fn is_true(text: &str) -> bool {
    text.eq_ignore_ascii_case("true")
}

impl PoolSettings {
    fn from_node(pool: Node) -> Self {
        let mut attributes = BTreeMap::new();
        for node in std::iter::once(pool).chain(pool.children()) {
            let prefix =
                if node == pool { String::new() } else { format!("{}.", node.tag_name().name()) };
            let retained_attributes =
                node.attributes().filter(|attribute| attribute.name() != "password");
            attributes.extend(retained_attributes.map(|attribute| {
                (format!("{prefix}{}", attribute.name()), attribute.value().into())
            }));
        }
        let element = pool.children().find(|node| node.has_tag_name("environmentVariables"));
        let parse_variable = |node: Node| {
            Some((node.attribute("name")?.into(), node.attribute("value").unwrap_or("").into()))
        };
        let variables = element.map(|element| {
            let entries = element.children().filter(|node| node.has_tag_name("add"));
            profiler::normalize_variables(entries.filter_map(parse_variable))
        });
        Self { attributes, variables }
    }
}

impl PoolConfig {
    /// An attribute of the pool's own entry, or one of its [`variables`](Self::variables). An
    /// inherited variable counts, because IIS copies the defaults into a pool at its first edit.
    pub fn get_raw_value(&self, name: &str) -> Option<String> {
        match is_attribute(name) {
            true => self.explicit.attributes.get(name).cloned(),
            false => self.variables().remove(name),
        }
    }

    pub fn is_flag_set(&self, attribute: &str) -> bool {
        self.get_attribute(attribute).is_some_and(is_true)
    }

    fn get_attribute(&self, name: &str) -> Option<&str> {
        self.explicit
            .attributes
            .get(name)
            .or(self.defaults.attributes.get(name))
            .map(String::as_str)
    }

    /// The variables that IIS adds for this pool. The pool's own `environmentVariables` element
    /// replaces that of `applicationPoolDefaults`, even if it is empty.
    pub fn variables(&self) -> Variables {
        self.explicit.variables.clone().unwrap_or_else(|| self.get_default_variables())
    }

    pub fn get_default_variables(&self) -> Variables {
        self.defaults.variables.clone().unwrap_or_default()
    }

    pub fn inherits_variables(&self) -> bool {
        self.explicit.variables.is_none()
    }

    /// A digest of [`variables`](Self::variables), whose values may be secrets.
    pub fn hash_variables(&self) -> Result<Digest> {
        Ok(Digest::from_content(&serde_json::to_vec(&self.variables())?))
    }

    /// The `appcmd set config` argument that removes the pool's `environmentVariables` element.
    pub fn format_variables_removal(&self) -> String {
        format!("/-[name='{}'].environmentVariables", self.name)
    }

    pub fn get_identity(&self) -> PoolIdentity {
        let build_identity =
            |name: &str, sid: &str| PoolIdentity { name: name.into(), sid: Some(sid.into()) };
        match self.get_attribute("processModel.identityType").map(str::to_lowercase).as_deref() {
            Some("localsystem" | "0") => build_identity(r"NT AUTHORITY\SYSTEM", "S-1-5-18"),
            Some("localservice" | "1") => build_identity(r"NT AUTHORITY\LOCAL SERVICE", "S-1-5-19"),
            Some("networkservice" | "2") => {
                build_identity(r"NT AUTHORITY\NETWORK SERVICE", "S-1-5-20")
            }
            Some("specificuser" | "3") => {
                let name = self.get_attribute("processModel.userName").unwrap_or_default();
                PoolIdentity { name: name.into(), sid: None }
            }
            _ => build_identity(
                &format!(r"IIS APPPOOL\{}", self.name),
                &compute_virtual_sid(&self.name),
            ),
        }
    }

    /// Returns the `appcmd set config` arguments that apply `values`, omitting unchanged values.
    pub fn format_edits(&self, values: &PoolValues) -> Result<Vec<String>> {
        let pool = &self.name;
        let mut edits = Vec::new();
        for (name, value) in
            values.iter().filter(|(name, value)| self.get_raw_value(name) != **value)
        {
            // The previous value is validated too, because it is restored through appcmd.
            let previous_value = self.get_raw_value(name);
            let mut texts = [pool].into_iter().chain(value).chain(&previous_value);
            ensure!(
                !texts.any(|text| text.contains(['\'', '"', '[', ']'])),
                "appcmd cannot set {name} of the pool {pool}, because the pool's name or that \
                 value has a quote or a square bracket"
            );
            let variables = format!("[name='{pool}'].environmentVariables");
            edits.push(match (is_attribute(name), &previous_value, value) {
                (true, _, Some(value)) => format!("/[name='{pool}'].{name}:{value}"),
                (true, _, None) => format!("/-[name='{pool}'].{name}"),
                (false, None, Some(value)) => {
                    format!("/+{variables}.[name='{name}',value='{value}']")
                }
                (false, _, Some(value)) => format!("/{variables}.[name='{name}'].value:{value}"),
                (false, _, None) => format!("/-{variables}.[name='{name}']"),
            });
        }
        Ok(edits)
    }
}

/// Computes the SID of a pool's virtual account, which Windows derives from the pool's name.
fn compute_virtual_sid(pool: &str) -> String {
    let name: Vec<u8> = pool.to_lowercase().encode_utf16().flat_map(u16::to_le_bytes).collect();
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &name);
    let parts = hash.as_ref().as_chunks().0.iter().map(|&part| u32::from_le_bytes(part));
    parts.fold("S-1-5-82".to_owned(), |sid, part| format!("{sid}-{part}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG_XML: &str = r#"<configuration><system.applicationHost><applicationPools>
        <add name="DefaultAppPool" />
        <add name="Shop" enable32BitAppOnWin64="True">
          <processModel identityType="SpecificUser" userName="CORP\shop" password="[enc:x]" />
          <environmentVariables><add name="Cor_Enable_Profiling" value="1" /></environmentVariables>
        </add>
        <add name="it's" />
        <add name="Empty"><environmentVariables /></add>
        <applicationPoolDefaults><processModel loadUserProfile="true" />
          <environmentVariables><add name="SHARED" value="1" /></environmentVariables>
        </applicationPoolDefaults>
      </applicationPools></system.applicationHost></configuration>"#;

    fn build_values(pairs: &[(&str, Option<&str>)]) -> PoolValues {
        pairs.iter().map(|&(name, value)| (name.into(), value.map(Into::into))).collect()
    }

    #[test]
    fn a_default_applies_but_is_not_a_raw_value() {
        let pools = parse_pools(CONFIG_XML).unwrap();
        assert!(pools[0].is_flag_set("processModel.loadUserProfile"));
        assert_eq!(pools[0].get_raw_value("processModel.loadUserProfile"), None);
        assert!(pools[1].is_flag_set("enable32BitAppOnWin64"));
        assert_eq!(pools[1].get_identity(), PoolIdentity { name: r"CORP\shop".into(), sid: None });
        assert_eq!(pools[1].get_raw_value("processModel.password"), None);
        let well_known = "S-1-5-82-3006700770-424185619-1745488364-794895919-4004696415";
        assert_eq!(pools[0].get_identity().sid.unwrap(), well_known);
    }

    #[test]
    fn only_a_pool_without_the_element_inherits_the_default_variables() {
        let pools = parse_pools(CONFIG_XML).unwrap();
        let [inheriting, shop, _, empty] = &pools[..] else { panic!("{pools:?}") };
        assert!(inheriting.variables().keys().eq(["SHARED"]));
        assert!(shop.variables().keys().eq(["COR_ENABLE_PROFILING"]));
        assert!(empty.variables().is_empty() && !empty.inherits_variables());
        let change = build_values(&[("SHARED", Some("0"))]);
        assert_eq!(
            inheriting.format_edits(&change).unwrap(),
            ["/[name='DefaultAppPool'].environmentVariables.[name='SHARED'].value:0"]
        );
        assert_eq!(
            shop.format_edits(&change).unwrap(),
            ["/+[name='Shop'].environmentVariables.[name='SHARED',value='0']"]
        );
    }

    #[test]
    fn only_changed_values_are_edited() {
        let desired_values = build_values(&[
            ("CORECLR_ENABLE_PROFILING", Some("0")),
            ("COR_ENABLE_PROFILING", Some("0")),
            ("COR_PROFILER", None),
            ("processModel.userName", None),
        ]);
        assert_eq!(
            parse_pools(CONFIG_XML).unwrap()[1].format_edits(&desired_values).unwrap(),
            [
                "/+[name='Shop'].environmentVariables.[name='CORECLR_ENABLE_PROFILING',value='0']",
                "/[name='Shop'].environmentVariables.[name='COR_ENABLE_PROFILING'].value:0",
                "/-[name='Shop'].processModel.userName",
            ]
        );
    }

    #[test]
    fn values_that_cannot_be_restored_are_rejected() {
        let pools = parse_pools(CONFIG_XML).unwrap();
        for (pool_index, name, value, expected_message) in
            [(2, "A", "0", "quote"), (0, "A", "x'].[name='B", "quote")]
        {
            let error =
                pools[pool_index].format_edits(&build_values(&[(name, Some(value))])).unwrap_err();
            assert!(error.to_string().contains(expected_message), "{error}");
        }
        assert!(is_shared(r#"<c><configurationRedirection enabled="true"/></c>"#).unwrap());
        assert!(!is_shared("<c><configurationRedirection/></c>").unwrap());
    }
}
