//! The keys that split a service's calls between versions of it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{Discovered, FieldName, List};
use crate::route::{Address, Identity, Wildcard};

section! {
    /// One version of a service, such as its canary.
    pub struct ServiceBackend {
        /// Names it in metrics and spans. It must be the same in every sidecar.
        pub name: String,
        pub endpoints: List<Address>,
        /// Its share of the calls is this, over the sum of the weights. Default: 1, or 0 with `when`.
        pub weight: Option<u32>,
        /// Calls that meet this go here, whatever the weights. The first backend that fits is chosen.
        pub when: Option<BackendCondition>,
        /// Replaces the service's `identity`.
        pub identity: Option<List<Identity>>,
        #[serde(skip)]
        pub discovered: Option<Discovered>,
    }

    /// What a call must have.
    pub struct BackendCondition {
        /// Headers and their values, where `*` is any text. All must fit.
        pub headers: BTreeMap<FieldName, Wildcard>,
    }
}

choice! {
    #[derive(Default)]
    pub enum Sticky {
        /// Each call draws its backend anew.
        #[default]
        None,
        /// A customer has one backend, in every sidecar.
        Customer,
        /// A user has one backend, in every sidecar.
        User,
    }
}

impl ServiceBackend {
    pub fn weight(&self) -> u32 {
        self.weight.unwrap_or(self.when.is_none().into())
    }
}
