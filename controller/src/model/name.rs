//! Validates the names that users give to tokens, recorders, triggers and trackers.

const MAX_NAME_BYTES: usize = 64;

/// The characters that a name may contain besides letters and digits.
pub struct Alphabet {
    symbols: &'static str,
    /// The subset of `symbols` that may be the first character.
    leading_symbols: &'static str,
    is_ascii_only: bool,
}

impl Alphabet {
    /// Excludes `:` and `(`, which mark the other kinds of [`Actor`](super::Actor).
    pub const TOKEN: Self = Self { symbols: "-_.@", leading_symbols: "", is_ascii_only: false };
    /// A recorder's name is a directory name and a command-line argument on its hosts.
    pub const RECORDER: Self = Self { symbols: "-_", leading_symbols: "_", is_ascii_only: true };
    pub const INTEGRATION: Self =
        Self { symbols: "-_.", leading_symbols: "-_.", is_ascii_only: false };
}

pub fn is_valid_name(name: &str, alphabet: Alphabet) -> bool {
    let is_allowed =
        |character: char, symbols: &str| character.is_alphanumeric() || symbols.contains(character);
    name.len() <= MAX_NAME_BYTES
        && (name.is_ascii() || !alphabet.is_ascii_only)
        && name.starts_with(|character| is_allowed(character, alphabet.leading_symbols))
        && name.chars().all(|character| is_allowed(character, alphabet.symbols))
}
