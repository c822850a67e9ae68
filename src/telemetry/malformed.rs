//! Logs why a malformed HTTP/2 request was reset.
//!
//! The `h2` crate resets such a stream before the sidecar sees it, has no option to be lenient, and
//! gives the cause only in a debug event. This turns that event into a warning.

use std::fmt::{self, Write};

use tokio::time::Instant;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::log::Throttle;

/// Where the events come from.
pub const TARGET: &str = "h2::server";
const AUTHORITY_HELP: &str = "the authority must be one host and port; a gRPC client whose target \
    lists several addresses or is a path needs one set, as with the option `grpc.default_authority`";

pub struct MalformedRequests;

impl<S: Subscriber> Layer<S> for MalformedRequests {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        static THROTTLE: Throttle = Throttle::new();
        if event.metadata().target() != TARGET {
            return true;
        }
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        // What follows the cause quotes the request, which may hold a secret.
        let cause =
            message.strip_prefix("malformed headers: ").and_then(|rest| rest.split(" (").next());
        if let Some(cause) = cause
            && let Some(left_out) = THROTTLE.admit(Instant::now())
        {
            let help = cause.contains("authority").then_some(AUTHORITY_HELP);
            tracing::warn!(cause, help, left_out, "reset a malformed HTTP/2 request");
        }
        false
    }
}
