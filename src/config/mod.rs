//! The config file: its types, how it is read, and what makes it valid.

mod address;
mod balance;
mod de;
mod document;
mod error;
mod file;
mod json;
mod jwks;
mod load;
pub mod manifest;
mod matchers;
mod mode;
mod otel;
mod pod;
mod policy;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod quantity;
mod routing;
mod scalar;
mod schema;
mod secret;
mod template;
mod text;
mod unlimitable;
mod url;
mod validate;
mod variables;
mod warnings;
mod web_origin;

pub use address::Listen;
pub use balance::{Balance, HashBy};
pub use de::suggest;
pub use error::{ConfigError, Fault};
#[cfg(feature = "control")]
pub use file::install_provider;
pub use file::{File, provider};
pub use json::{Variables, settings};
pub use jwks::{Jwks, SigningKeys};
pub use load::{FilesVersion, Sources, complete, load};
pub use pod::{AdvisedPolicy, Discovered, PodPort, PodPorts, PolicySource};
#[cfg(any(feature = "control", test, fuzzing))]
pub use policy::PolicyHome;
pub use policy::{PodPolicies, PolicyKind, check_manifests};
pub use quantity::{HumanDuration, Percent, Rate, Ratio, Size, Timeout};
pub use routing::{CallMatch, HeaderEdit, Redirect, RoutingRule, TextMatch, WeightedBackend};
pub use scalar::{FieldName, List};
pub use schema::*;
pub use secret::{Hidden, Secret};
pub use template::{BulkRequest, IDS, IDS_VALUE, ITEM_VALUE, Pointer};
pub use text::{documents, read_from};
pub use unlimitable::Unlimitable;
pub use url::{RedisUrl, Url};
pub use warnings::warnings;
pub use web_origin::WebOrigin;
