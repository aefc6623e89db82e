//! Fuzzes the parsers of an EventPipe stream, which the traced process controls.
#![no_main]
#![allow(dead_code)]

#[path = "../../src/collectors/dotnet/decoder.rs"]
mod decoder;
#[path = "../../src/collectors/dotnet/format.rs"]
mod format;
#[path = "../../src/collectors/dotnet/methods.rs"]
mod methods;
#[path = "../../src/collectors/dotnet/providers.rs"]
mod providers;
#[path = "../../src/collectors/dotnet/redaction.rs"]
mod redaction;
#[path = "../../src/collectors/dotnet/routes.rs"]
mod routes;
#[path = "../../src/collectors/dotnet/stream.rs"]
mod stream;
/// The worker's module also reads `/proc`, and parses nothing from the stream.
mod host {
    pub mod secrets {
        pub const MIN_VALUE_CHARACTERS: usize = 6;

        pub fn split_values(text: &str) -> impl Iterator<Item = &str> {
            [text].into_iter().filter(|value| value.len() >= MIN_VALUE_CHARACTERS)
        }
    }
}

use decoder::{Item, StreamDecoder};
use redaction::{Redactor, SensitiveField};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let redactor = Redactor::new(&["--password".into()], &[("KEY".into(), "secret-value".into())]);
    let (mut methods, mut routes) =
        (methods::MethodTable::default(), routes::RouteResolver::default());
    let mut visit = |item: Item| {
        if let Item::Event(event) = item {
            methods.record_event(&event);
            routes.resolve_template(event.record.activity_id, event.payload);
            let (provider, event_id) = event.metadata.get_key();
            redactor.redact_payload(SensitiveField::from_event(provider, event_id), event.payload);
        }
        Ok(())
    };
    let mut decoder = StreamDecoder::default();
    let _ = data.chunks(1000).try_for_each(|chunk| decoder.push_bytes(chunk, &mut visit));
    for (start, method) in methods.iter_methods() {
        assert!(methods.find_method(start).is_some());
        method.encode_payload(start);
    }
    routes.resolve_template([0; 16], data);

    let mut writer = stream::TraceWriter::new(std::io::sink(), redactor, Vec::new());
    let _ = writer.push_bytes(data).and_then(|()| writer.finish());
});
