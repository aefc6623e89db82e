//! Kubernetes label selectors, with globs in values and the built-in label `name`.

use std::{fmt, str::FromStr};

use wildmatch::WildMatch;

use super::{HostName, Labels, ValidationError, host::is_label_character, impl_string_serde};
use crate::{invalid, text::truncate_text};

const MAX_SELECTOR_BYTES: usize = 8192;
const EXAMPLES: &str = "write it like `role=web,zone!=b`, `name=web-*`, `zone in (a,b)` or `all`";

#[derive(Debug, Clone, PartialEq)]
pub struct Selector {
    text: String,
    requirements: Vec<Requirement>,
}

/// Matches if the label has one of `values`. If `negated`, matches if it has none or is missing.
#[derive(Debug, Clone, PartialEq)]
struct Requirement {
    key: String,
    values: Vec<WildMatch>,
    negated: bool,
}

impl Selector {
    pub fn all() -> Self {
        Self { text: "all".to_owned(), requirements: Vec::new() }
    }

    pub fn matches_host(&self, name: &HostName, labels: &Labels) -> bool {
        self.matches(|key| match key {
            "name" => Some(name.as_str()),
            _ => labels.get(key).map(String::as_str),
        })
    }

    pub fn matches<'a>(&self, get_label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.requirements.iter().all(|Requirement { key, values, negated }| {
            let has_value = |value| values.iter().any(|parse_pattern| parse_pattern.matches(value));
            get_label(key).is_some_and(has_value) != *negated
        })
    }

    /// Returns the selector in which each bare word that `is_host_name` accepts selects that host,
    /// as in `web-1,web-2` or `role=web,!web-1`. Otherwise a bare word tests for a label.
    pub fn resolve_host_names(&self, is_host_name: impl Fn(&str) -> bool) -> Self {
        let (mut parts, mut included, mut excluded) = (Vec::new(), Vec::new(), Vec::new());
        for (part, Requirement { key, negated, .. }) in
            split_requirements(&self.text).zip(&self.requirements)
        {
            match (!part.contains(['=', '(']) && is_host_name(key), negated) {
                (false, _) => parts.push(part.to_owned()),
                (true, false) => included.push(key.as_str()),
                (true, true) => excluded.push(key.as_str()),
            }
        }
        if parts.len() == self.requirements.len() {
            return self.clone();
        }
        for (names, operator, list_operator) in [(included, "=", "in"), (excluded, "!=", "notin")] {
            match names[..] {
                [] => {}
                [name] => parts.push(format!("name{operator}{name}")),
                _ => parts.push(format!("name {list_operator} ({})", names.join(","))),
            }
        }
        parts.join(",").parse().unwrap_or_else(|_| self.clone())
    }

    /// Like [`Self::resolve_host_names`], for the words that name one of `hosts` and no label.
    pub fn resolve_among<'a>(
        &self,
        hosts: impl Iterator<Item = (&'a HostName, &'a Labels)> + Clone,
    ) -> Self {
        self.resolve_host_names(|word| {
            hosts.clone().any(|(name, _)| name.as_str().eq_ignore_ascii_case(word))
                && hosts.clone().all(|(_, labels)| !labels.contains_key(word))
        })
    }

    /// Lists each `WORD` of a requirement `!WORD`.
    pub fn list_negated_words(&self) -> impl Iterator<Item = &str> {
        split_requirements(&self.text).filter_map(|part| Some(part.strip_prefix('!')?.trim()))
    }

    /// Makes each `!WORD` for which `is_unknown` holds exclude a future label and a future host.
    pub fn exclude_future_hosts(&self, is_unknown: impl Fn(&str) -> bool) -> Self {
        if !self.list_negated_words().any(&is_unknown) {
            return self.clone();
        }
        let rewrite = |part: &str| match part.strip_prefix('!').map(str::trim) {
            Some(word) if is_unknown(word) => format!("{word}!=*,name!={word}"),
            _ => part.to_owned(),
        };
        let parts: Vec<_> = split_requirements(&self.text).map(rewrite).collect();
        parts.join(",").parse().unwrap_or_else(|_| self.clone())
    }

    /// Lists the labels that a host must have, each with the globs of which one must match.
    pub fn list_required_labels(&self) -> impl Iterator<Item = (&str, Vec<String>)> {
        let required = self.requirements.iter().filter(|requirement| !requirement.negated);
        required.map(|requirement| {
            (requirement.key.as_str(), requirement.values.iter().map(WildMatch::pattern).collect())
        })
    }

    /// The label keys that the selector tests, used to explain an empty result.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.requirements.iter().map(|requirement| requirement.key.as_str())
    }
}

impl FromStr for Selector {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        let text = text.trim();
        if text.is_empty() {
            invalid!("the selector is empty; {EXAMPLES}");
        }
        if text.len() > MAX_SELECTOR_BYTES {
            invalid!(
                "the selector is over {MAX_SELECTOR_BYTES} bytes long; select the hosts by label, \
                 or with a host list"
            );
        }
        if text.eq_ignore_ascii_case("all") {
            return Ok(Self::all());
        }
        let requirements = split_requirements(text).map(|part| {
            parse_requirement(part).ok_or_else(|| {
                let part = truncate_text(part, 100);
                ValidationError(format!(
                    "cannot parse `{}` in the selector; {EXAMPLES}",
                    part.escape_debug()
                ))
            })
        });
        Ok(Self { text: text.to_owned(), requirements: requirements.collect::<Result<_, _>>()? })
    }
}

/// Splits at the commas that are outside parentheses.
fn split_requirements(text: &str) -> impl Iterator<Item = &str> {
    let mut in_list = false;
    let is_separator = move |character| {
        in_list = (in_list || character == '(') && character != ')';
        character == ',' && !in_list
    };
    text.split(is_separator).map(str::trim)
}

fn parse_requirement(text: &str) -> Option<Requirement> {
    let (key, values, negated) = if let Some((head, list)) = text.split_once('(') {
        let (key, operator) = head.trim().split_once(char::is_whitespace)?;
        let negated = match operator.trim().to_ascii_lowercase().as_str() {
            "in" => false,
            "notin" | "not in" => true,
            _ => return None,
        };
        let list = list.strip_suffix(')').filter(|list| !list.trim().is_empty())?;
        (key, list.split(',').collect(), negated)
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, vec![value], true)
    } else if let Some((key, value)) = text.split_once("==").or_else(|| text.split_once('=')) {
        (key, vec![value], false)
    } else {
        let absent_key = text.strip_prefix('!');
        (absent_key.unwrap_or(text), vec!["*"], absent_key.is_some())
    };
    let key = key.trim();
    let is_name = key.eq_ignore_ascii_case("name");
    let parse_pattern = |value: &str| {
        let value = value.trim();
        let is_valid = value.chars().all(|c| is_label_character(c) || c == '*' || c == '?');
        is_valid
            .then(|| WildMatch::new(&if is_name { value.to_lowercase() } else { value.to_owned() }))
    };
    if key.is_empty() || !key.chars().all(is_label_character) {
        return None;
    }
    Some(Requirement {
        key: if is_name { "name" } else { key }.to_owned(),
        values: values.into_iter().map(parse_pattern).collect::<Option<_>>()?,
        negated,
    })
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl_string_serde!(Selector);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_like_kubernetes() {
        let name = "Web-1".parse().unwrap();
        let labels = Labels::from([("role".into(), "web".into()), ("zone".into(), "a".into())]);
        for (selector, expected) in [
            ("all", true),
            ("role=web", true),
            (" role == web , zone != b ", true),
            ("role=web,zone!=a", false),
            ("role=Web", false),
            ("NAME=WEB-*", true),
            ("name=web-??", false),
            ("zone in (a, b),role", true),
            ("zone notin (a,b)", false),
            ("rack!=1", true),
            ("rack notin (1)", true),
            ("rack=*", false),
            ("!rack", true),
            ("!role", false),
        ] {
            let parsed: Selector = selector.parse().unwrap();
            assert_eq!(parsed.matches_host(&name, &labels), expected, "{selector}");
        }
    }

    #[test]
    fn bare_word_is_host_name_unless_a_label_has_that_name() {
        let names = ["web-1", "web-2", "canary"].map(|name| name.parse().unwrap());
        let labels = Labels::from([("canary".into(), "yes".into())]);
        for (selector, expected) in [
            ("Web-1", "name=Web-1"),
            ("web-1, web-2", "name in (web-1,web-2)"),
            ("zone in (a,b),!web-2", "zone in (a,b),name!=web-2"),
            ("canary", "canary"),
            ("web-3", "web-3"),
            ("web-1=*", "web-1=*"),
            ("all", "all"),
        ] {
            let hosts = names.iter().map(|name| (name, &labels));
            let resolved = selector.parse::<Selector>().unwrap().resolve_among(hosts);
            assert_eq!(resolved.to_string(), expected);
        }
    }

    #[test]
    fn rejects_invalid_syntax() {
        for selector in [
            "",
            " ",
            ",",
            "role=web,",
            "=web",
            "a in ()",
            "a in (b",
            "a of (b)",
            "a=b c",
            "a=b=c",
            "web-*",
        ] {
            assert!(selector.parse::<Selector>().is_err(), "{selector:?}");
        }
    }
}
