//! Tests that migrations derive their new columns from the rows of release 0.1.0.

use sqlx::query_as;

use super::{SQLITE_FILE, Store};

const SAMPLE_DATABASE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/formats/0.1.0/controller/record.db");

#[tokio::test]
async fn stop_columns_are_filled_from_released_database() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::copy(SAMPLE_DATABASE, directory.path().join(SQLITE_FILE)).unwrap();

    let store = Store::open(None, directory.path()).await.unwrap();
    let select = query_as("SELECT stopped_by, stopped_at FROM jobs");
    let stop: (String, i64) = select.fetch_one(store.reader_pool()).await.unwrap();
    assert_eq!(stop, ("admin".into(), 1_799_406_262_959));
}
