//! Reads a JSON profile within the memory budget. Accepts a BOM, UTF-16 and a truncated document.

use std::{fs::File, io::Read, marker::PhantomData};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::DeserializeOwned;

use super::{ReadError, Reader, Recording, invalid_data_error, source::MemoryBudget};

const MAX_TEXT_BYTES: u64 = 256 << 20;

/// The document of a JSON format. None has wall-clock timestamps.
pub(super) trait JsonProfile: DeserializeOwned + 'static {
    /// Completes "expected" in an error message.
    const DESCRIPTION: &str;

    /// Unless `is_complete`, the document has only the values before the file's truncation.
    fn write_recording(
        self,
        is_complete: bool,
        budget: MemoryBudget,
        recording: &mut Recording,
    ) -> Result<(), ReadError>;

    fn create_reader() -> Box<dyn Reader> {
        Box::new(JsonReader::<Self> { budget: MemoryBudget::default(), format: PhantomData })
    }
}

struct JsonReader<T> {
    budget: MemoryBudget,
    format: PhantomData<T>,
}

impl<T: JsonProfile> Reader for JsonReader<T> {
    fn read(&mut self, file: File, recording: &mut Recording) -> Result<(), ReadError> {
        recording.reject_time_range()?;
        let (document, result) = read_document::<T>(file, &mut self.budget)?;
        document.write_recording(result.is_ok(), self.budget, recording).and(result)
    }
}

/// Returns the document, and `Err(Truncated)` if it has only the complete values of the file.
fn read_document<T: JsonProfile>(
    file: File,
    budget: &mut MemoryBudget,
) -> Result<(T, Result<(), ReadError>), ReadError> {
    let mut text = Vec::new();
    let decoder = DecodeReaderBytesBuilder::new().strip_bom(true).build(budget.open(file)?);
    let read_result = decoder.take(MAX_TEXT_BYTES).read_to_end(&mut text);
    if text.len() as u64 == MAX_TEXT_BYTES {
        return Err(invalid_data_error(format!(
            "the JSON text exceeds {} MB",
            MAX_TEXT_BYTES >> 20
        )));
    }
    let get_parsed_size = |&byte: &u8| match byte {
        b'[' | b'{' => 64,
        b',' => 12,
        _ => 1,
    };
    budget.check(text.iter().map(get_parsed_size).sum())?;
    match serde_json::from_slice(&text) {
        Ok(document) => Ok((document, read_result.map(drop).map_err(ReadError::from))),
        Err(error) if error.is_eof() => {
            close_document(&mut text);
            let document = serde_json::from_slice(&text).map_err(|_| ReadError::Truncated)?;
            Ok((document, Err(ReadError::Truncated)))
        }
        Err(error) => Err(invalid_data_error(format!("expected {}: {error}", T::DESCRIPTION))),
    }
}

/// Removes everything after the last array element that is complete, and closes the brackets.
/// An array directly inside another is one value, because a part of a stack is a different stack.
fn close_document(text: &mut Vec<u8>) {
    let (mut length, mut closing_brackets) = (0, Vec::new());
    let (mut open_brackets, mut is_in_string, mut is_escaped) = (Vec::new(), false, false);
    for (index, &byte) in text.iter().enumerate() {
        match byte {
            _ if is_in_string => {
                (is_in_string, is_escaped) =
                    (is_escaped || byte != b'"', !is_escaped && byte == b'\\');
            }
            b'"' => is_in_string = true,
            b'[' => open_brackets.push(b']'),
            b'{' => open_brackets.push(b'}'),
            b']' | b'}' => _ = open_brackets.pop(),
            b',' if open_brackets.ends_with(b"}]") && open_brackets.len() <= 256 => {
                length = index;
                closing_brackets.clone_from(&open_brackets);
            }
            _ => {}
        }
    }
    text.truncate(length);
    text.extend(closing_brackets.iter().rev());
}
