//! An argument list with `{placeholders}`. It never passes through a shell.
//!
//! Invariant: a value stays inside its one argument, and never makes it an option or the program.

use std::{collections::BTreeMap, path::Path};

use fleetcap_protocol::{
    invalid,
    model::{HostName, ParamKind, ParamValue, ValidationError},
    text::format_suggestion,
};
use serde::Deserialize;

use crate::os;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandTemplate(Vec<ArgumentTemplate>);

/// One argument, or any other text with placeholders.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct ArgumentTemplate(Vec<TemplatePart>);

#[derive(Debug, Clone)]
enum TemplatePart {
    Text(String),
    Placeholder(String),
}

/// The value of each placeholder.
#[derive(Debug, Clone, Default)]
pub struct PlaceholderValues {
    by_name: BTreeMap<String, String>,
    /// The placeholders whose values come from the recipe itself, and may therefore be options.
    trusted_names: Vec<String>,
}

impl PlaceholderValues {
    pub fn from_target(host: &HostName, app: Option<&str>) -> Self {
        let mut values = Self::default();
        values.set("host", host);
        values.set("app", app.unwrap_or_default());
        values
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.by_name.insert(name.to_owned(), value.to_string());
    }

    /// A duration is in seconds, or `{name:ms}`. A size is in bytes, or `{name:mib}`, rounded up.
    pub fn set_param(&mut self, name: &str, kind: ParamKind, value: &ParamValue, is_trusted: bool) {
        match (kind, value) {
            (ParamKind::Duration, &ParamValue::Integer(millis)) => {
                self.set(name, millis as f64 / 1000.0);
                self.set(&format!("{name}:ms"), millis);
            }
            (ParamKind::Size, &ParamValue::Integer(bytes)) => {
                self.set(name, bytes);
                self.set(&format!("{name}:mib"), bytes.unsigned_abs().div_ceil(1 << 20));
            }
            _ => self.set(name, value),
        }
        self.trusted_names.extend(is_trusted.then(|| name.to_owned()));
    }

    /// Returns the placeholders that the parameter `name` of type `kind` defines.
    pub fn list_placeholders(name: &str, kind: ParamKind) -> Vec<String> {
        let mut values = Self::default();
        values.set_param(name, kind, &ParamValue::Integer(0), false);
        values.by_name.into_keys().collect()
    }

    /// Returns the values that steps also receive as environment variables.
    pub fn to_environment(&self) -> impl Iterator<Item = (String, String)> {
        let to_variable = |name: &str| {
            Some((format!("FLEETCAP_{}", name.to_uppercase()), self.by_name.get(name)?.clone()))
        };
        ["host", "app", "pid", "work", "capture"].into_iter().filter_map(to_variable)
    }
}

impl CommandTemplate {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn uses_placeholder(&self, name: &str) -> bool {
        self.0
            .iter()
            .any(|argument| argument.placeholder_names().any(|placeholder| placeholder == name))
    }

    pub fn validate_placeholders(&self, known_names: &[&str]) -> Result<(), ValidationError> {
        if let Some(name) =
            self.0[0].placeholder_names().find(|name| !["fleetcap", "work", "host"].contains(name))
        {
            invalid!("{{{name}}} cannot name the program: only the host decides what runs on it");
        }
        let arguments = &self.0[usize::from(self.is_own_program())..];
        arguments.iter().try_for_each(|argument| argument.validate_placeholders(known_names))
    }

    /// Whether it runs a built-in collector that pauses the app.
    pub fn is_pausing_collector(&self) -> bool {
        let is_pausing = |argument: &ArgumentTemplate| matches!(&argument.0[..], [TemplatePart::Text(text)] if text == "dotnet-heap" || text == "dotnet-dump");
        self.is_own_program() && self.0.iter().any(is_pausing)
    }

    fn is_own_program(&self) -> bool {
        matches!(&self.0[0].0[..], [TemplatePart::Placeholder(name)] if name == "fleetcap")
    }

    /// Renders the argument list. The program is resolved now, so a missing one fails early.
    pub fn resolve(
        &self,
        values: &PlaceholderValues,
        directory: &Path,
        environment: &BTreeMap<String, String>,
    ) -> Result<Vec<String>, ValidationError> {
        let arguments = self.0[1..].iter().map(|argument| argument.render_template(values));
        let argv: Vec<String> =
            std::iter::once(self.resolve_program(values, directory, environment))
                .chain(arguments)
                .collect::<Result<_, _>>()?;
        self.check_shell_injection(&argv, values).map(|()| argv)
    }

    /// Windows passes the command line as one string, which its shells interpret as code.
    fn check_shell_injection(
        &self,
        argv: &[String],
        values: &PlaceholderValues,
    ) -> Result<(), ValidationError> {
        let program = argv[0].rsplit(['/', '\\']).next().unwrap_or_default().to_lowercase();
        let is_file = |argument: &ArgumentTemplate| matches!(&argument.0[..], [TemplatePart::Text(text)] if text.eq_ignore_ascii_case("-file"));
        let (code, extra_safe_characters) = match program.trim_end_matches(".exe") {
            "cmd" => (&self.0[1..], ""),
            "powershell" | "pwsh" => {
                (&self.0[..self.0.iter().position(is_file).unwrap_or(self.0.len())], "")
            }
            script if script.ends_with(".cmd") || script.ends_with(".bat") => (&self.0[1..], " :,"),
            _ => return Ok(()),
        };
        let is_safe = |character: char| {
            character.is_ascii_alphanumeric()
                || "._-".contains(character)
                || extra_safe_characters.contains(character)
        };
        let is_from_job = |name: &&str| {
            !["work", "out"].contains(name)
                && !values.trusted_names.iter().any(|trusted_name| trusted_name == name)
        };
        match code
            .iter()
            .flat_map(ArgumentTemplate::placeholder_names)
            .filter(is_from_job)
            .find(|name| !values.by_name[*name].chars().all(is_safe))
        {
            Some(name) => invalid!(
                "{program} would read the value of `{name}` as code, so it may hold only letters, \
                 digits and `._-`; a PowerShell script that is run with -File takes any text"
            ),
            None => Ok(()),
        }
    }

    pub fn resolve_program(
        &self,
        values: &PlaceholderValues,
        directory: &Path,
        environment: &BTreeMap<String, String>,
    ) -> Result<String, ValidationError> {
        match self.is_own_program() {
            true => Ok(os::SELF_PROGRAM_PLACEHOLDER.to_owned()),
            // An earlier step creates the program.
            false if self.0[0].placeholder_names().any(|name| name == "work") => {
                self.0[0].render_template(values)
            }
            false => find_program(&self.0[0].render_template(values)?, directory, environment),
        }
    }
}

fn find_program(
    name: &str,
    directory: &Path,
    environment: &BTreeMap<String, String>,
) -> Result<String, ValidationError> {
    match which::which_in(name, environment.get("PATH"), directory) {
        Ok(path) => Ok(path.to_string_lossy().into_owned()),
        Err(_) if name.contains(char::is_whitespace) && !name.contains(['/', '\\']) => {
            invalid!(
                "the program `{name}` was not found; give each argument its own string in the list"
            )
        }
        Err(_) if directory.join(name).is_file() => match name.contains(['/', '\\']) {
            true => invalid!("the program {} is not executable", directory.join(name).display()),
            false => invalid!(
                "`{name}` is not on the PATH; for the one in {}, write `./{name}`",
                directory.display()
            ),
        },
        Err(_) => invalid!(
            "the program `{name}` was not found on this host; install it, or give its full path"
        ),
    }
}

impl ArgumentTemplate {
    fn placeholder_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| match part {
            TemplatePart::Placeholder(name) => Some(name.as_str()),
            TemplatePart::Text(_) => None,
        })
    }

    pub fn validate_placeholders(&self, known_names: &[&str]) -> Result<(), ValidationError> {
        match self.placeholder_names().find(|name| !known_names.contains(name)) {
            Some(name) => invalid!(
                "unknown placeholder {{{name}}}; {} (write {{{{ for a literal brace)",
                format_suggestion(name, known_names.iter().copied())
            ),
            None => Ok(()),
        }
    }

    pub fn render_template(&self, values: &PlaceholderValues) -> Result<String, ValidationError> {
        let mut argument = String::new();
        for part in &self.0 {
            let name = match part {
                TemplatePart::Text(text) => {
                    argument += text;
                    continue;
                }
                TemplatePart::Placeholder(name) => name,
            };
            let Some(value) = values.by_name.get(name) else {
                invalid!("unknown placeholder {{{name}}}")
            };
            let is_option_prefix = |&first: &char| first == '-' || (cfg!(windows) && first == '/');
            if let Some(first) = value.chars().next().filter(is_option_prefix)
                && argument.is_empty()
                && !values.trusted_names.contains(name)
            {
                invalid!(
                    "the value `{value}` of `{name}` begins with `{first}`, so the tool would \
                     take it for an option"
                );
            }
            // Any user of the host can start a process with any name.
            if name == "app"
                && (value.starts_with('.') || !value.chars().all(is_safe_name_character))
            {
                invalid!(
                    "the app's name {value:?} is not safe to pass to a command: it must not begin \
                     with `.`, and may contain only letters, digits, spaces and `-_.+@:,=`"
                );
            }
            argument += value;
        }
        Ok(argument)
    }
}

fn is_safe_name_character(character: char) -> bool {
    character.is_alphanumeric() || " -_.+@:,=".contains(character)
}

impl TryFrom<Vec<String>> for CommandTemplate {
    type Error = ValidationError;

    fn try_from(argv: Vec<String>) -> Result<Self, ValidationError> {
        if argv.first().is_none_or(String::is_empty) {
            invalid!(
                "a command is a list that begins with a program, like [\"mytool\", \"start\"]"
            );
        }
        argv.into_iter().map(ArgumentTemplate::try_from).collect::<Result<_, _>>().map(Self)
    }
}

impl TryFrom<String> for ArgumentTemplate {
    type Error = ValidationError;

    fn try_from(text: String) -> Result<Self, ValidationError> {
        if text.contains('\0') {
            invalid!("an argument cannot hold a NUL");
        }
        let (mut parts, mut rest) = (Vec::new(), text.as_str());
        while let Some(index) = rest.find(['{', '}']) {
            let (before, brace) = rest.split_at(index);
            let (part, length) = if brace.starts_with("{{") || brace.starts_with("}}") {
                (TemplatePart::Text(brace[..1].to_owned()), 2)
            } else if brace.starts_with('}') {
                (TemplatePart::Text("}".to_owned()), 1)
            } else if let Some(end) = brace.find('}') {
                (TemplatePart::Placeholder(brace[1..end].to_owned()), end + 1)
            } else {
                invalid!("a `{{` is never closed; write {{{{ for a literal brace");
            };
            parts.extend([TemplatePart::Text(before.to_owned()), part]);
            rest = &brace[length..];
        }
        parts.push(TemplatePart::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, TemplatePart::Text(text) if text.is_empty()));
        Ok(Self(parts))
    }
}
