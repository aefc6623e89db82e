//! Loads settings from a TOML file. `FLEETCAP_<SETTING>` environment variables override it.
//!
//! `__` separates nested keys, as in `FLEETCAP_LABELS__ROLE=web`. A list or a table is written in
//! TOML, as in `FLEETCAP_APM__ON='["apm", "on"]'`. Keys are lowercased, except for the variable
//! name in `FLEETCAP_ENV__NAME`.

use std::path::{Path, PathBuf};

use config::{Config, File, FileFormat};
use serde::de::{self, DeserializeOwned, Visitor};

use super::files::{add_suggestion, parse_toml, read_text};
use fleetcap_protocol::model::ValidationError;

pub struct LoadedSettings<T> {
    pub settings: T,
    /// The absolute base of relative paths: the file's directory, or else the working directory.
    pub base_directory: PathBuf,
}

/// `T` must deny unknown fields, and have a default for each of its own.
pub fn load_settings<T: DeserializeOwned>(
    file: Option<&Path>,
) -> Result<LoadedSettings<T>, ValidationError> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let absolute_path = std::path::absolute(file.unwrap_or(Path::new("settings")));
    let absolute_path = absolute_path.map_err(|error| {
        ValidationError(format!("cannot resolve the config file path: {error}"))
    })?;
    let base_directory = absolute_path.parent().unwrap_or(&absolute_path).to_owned();
    Ok(LoadedSettings { settings: merge_sources(file, variables)?, base_directory })
}

fn merge_sources<T: DeserializeOwned>(
    file: Option<&Path>,
    variables: impl Iterator<Item = (String, String)>,
) -> Result<T, ValidationError> {
    let mut builder = Config::builder();
    if let Some(file) = file {
        let text = read_text(file)?;
        // Only this parser reports the line number of an error.
        parse_toml::<T>(&text, file)?;
        builder = builder.add_source(File::from_str(&text, FileFormat::Toml));
    }
    let to_validation_error = |error: config::ConfigError| {
        let message = add_suggestion(&error.to_string());
        ValidationError(format!("invalid FLEETCAP_ environment variable: {message}"))
    };
    // The CLI and recipe steps use other environment variables with the same prefix.
    let known_keys = get_field_names::<T>();
    for (name, value) in variables.filter(|(_, value)| !value.is_empty()) {
        let Some(key) = name.strip_prefix("FLEETCAP_") else { continue };
        let variable_name = key.strip_prefix("ENV__");
        let key = match variable_name {
            Some(variable_name) => format!("env.{variable_name}"),
            None => key.to_lowercase().replace("__", "."),
        };
        if !known_keys.contains(&key.split('.').next().unwrap_or_default()) {
            continue;
        }
        let line = format!("{key} = {value}");
        let may_be_toml = variable_name.is_none() && value.starts_with(['[', '{']);
        builder = if may_be_toml && line.parse::<toml::Table>().is_ok() {
            builder.add_source(File::from_str(&line, FileFormat::Toml))
        } else {
            builder.set_override(key, value).map_err(to_validation_error)?
        };
    }
    builder.build().and_then(Config::try_deserialize).map_err(to_validation_error)
}

/// Returns the field names of the struct `T`, which serde exposes only to a deserializer.
pub fn get_field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    struct FieldNameCollector<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for FieldNameCollector<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("this deserializer only collects field names"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut names: &[&str] = &[];
    let _ = T::deserialize(FieldNameCollector(&mut names));
    names
}

#[cfg(test)]
mod tests {
    use super::*;
    use fleetcap_protocol::model::Labels;

    #[derive(Debug, Default, PartialEq, serde::Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct ExampleSettings {
        data_dir: String,
        limit: u32,
        allow: Vec<String>,
        labels: Labels,
        env: Labels,
    }

    fn load_example(
        file: &[u8],
        variables: &[(&str, &str)],
    ) -> Result<ExampleSettings, ValidationError> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("example.toml");
        std::fs::write(&path, file).unwrap();
        merge_sources(
            Some(&path),
            variables.iter().map(|&(name, value)| (name.into(), value.into())),
        )
    }

    #[test]
    fn environment_overrides_file_with_windows_encoding() {
        let file = "\u{feff}data_dir = 'a'\r\nlimit = 1\r\n[labels]\r\nZone = \
                    'b'\r\n\"k8s.io/os\" = 'c'\r\n";
        let utf16: Vec<u8> = file.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variables = [
            ("FLEETCAP_LIMIT", "2"),
            ("FLEETCAP_ALLOW", r#"["x", "y"]"#),
            ("FLEETCAP_LABELS__ROLE", "007"),
            ("FLEETCAP_ENV__JAVA_HOME", "/opt/jdk"),
            ("FLEETCAP_ENV__Logging__Scopes", "[1]"),
            ("FLEETCAP_TOKEN", "not a setting"),
        ];
        let labels = [("Zone", "b"), ("k8s.io/os", "c"), ("role", "007")];
        let env = [("JAVA_HOME", "/opt/jdk"), ("Logging__Scopes", "[1]")];
        let expected = ExampleSettings {
            data_dir: "a".into(),
            limit: 2,
            allow: vec!["x".into(), "y".into()],
            labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
            env: env.map(|(key, value)| (key.into(), value.into())).into(),
        };
        assert_eq!(load_example(file.as_bytes(), &variables).as_ref(), Ok(&expected));
        assert_eq!(load_example(&utf16, &variables), Ok(expected));
    }

    #[test]
    fn unknown_key_error_has_line_number_and_omits_value() {
        let error = load_example(b"limit = 1\ndatadir = 'hunter2'\n", &[]).unwrap_err().0;
        assert!(
            error.ends_with("example.toml:2: unknown key `datadir`; did you mean `data_dir`?"),
            "{error}"
        );
    }
}
