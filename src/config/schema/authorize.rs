//! The keys for asking another server whether a request may reach the app.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{FieldName, HumanDuration, List, Size, Url};
use crate::route::Pattern;

section! {
    /// Asks a firewall or an auth service first, in the HTTP form of Envoy's ext_authz.
    pub struct Authorize {
        /// Names the rule in refusals and metrics.
        pub name: String,
        /// The server to ask. Its path, if it has one, is put before the request's.
        pub url: Url,
        /// `[METHOD] PATH`. Default: every request.
        #[serde(default, rename = "match")]
        pub patterns: List<Pattern>,
        /// Requests that the server is not asked about.
        #[serde(default)]
        pub except: List<Pattern>,
        /// How much of a request's body the server is shown. Default: none, and any body passes.
        pub body: Option<Size>,
        /// What to do with a body that is longer than `body`. Default: `refuse`.
        pub on_large_body: Option<OnLargeBody>,
        /// How long the server may take to answer. Default: 1s.
        pub timeout: Option<HumanDuration>,
        /// What to do when the server gives no verdict.
        #[serde(default)]
        pub on_error: OnAuthorizeError,
        /// Headers that the app gets from the server's answer, and never from a caller.
        #[serde(default)]
        pub headers: List<FieldName>,
        /// The sidecar's own `mode` does not apply here.
        #[serde(default)]
        pub mode: AuthorizeMode,
    }
}

choice! {
    pub enum OnLargeBody {
        /// The request gets 413.
        Refuse,
        /// The server judges it by its start, and the rest reaches the app unseen.
        Partial,
    }

    #[derive(Default)]
    pub enum OnAuthorizeError {
        /// The request gets 503.
        #[default]
        Refuse,
        /// The request reaches the app, without `headers`.
        Pass,
    }

    #[derive(Default)]
    pub enum AuthorizeMode {
        /// The server's verdict holds.
        #[default]
        Enforce,
        /// The server is asked, and its refusals are only counted.
        Observe,
    }
}

impl Authorize {
    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(1), |own| own.0)
    }

    pub fn is_observed(&self) -> bool {
        self.mode == AuthorizeMode::Observe
    }

    pub fn takes_partial_bodies(&self) -> bool {
        self.on_large_body == Some(OnLargeBody::Partial)
    }
}
