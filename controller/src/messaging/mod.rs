//! The controller's transient messages: change notifications, and queries to hosts.

mod host_queries;
mod notifications;
mod stream;

pub use self::notifications::{ChangeNotifier, ChangeSet, JobWatch};
pub(crate) use self::stream::consume_stream;
