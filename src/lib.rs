//! nearside, a service mesh sidecar that removes calls.
//!
//! This library is the inside of the binary, and its Rust API is not stable. Imports point down
//! the list below, and features do not import one another.

pub mod cli;

#[cfg(any(test, fuzzing))]
pub mod properties;
#[doc(hidden)]
pub mod stages;

mod sidecar;

mod demo;

mod console;

mod admin;

mod kube;

mod allow;
mod authorize;
mod backends;
mod batch;
mod cache;
mod caller;
mod context;
mod cors;
mod deny;
mod events;
mod limit;
mod reads;
mod shed;
mod survey;
mod upstream;

mod redis;

mod telemetry;

mod http;

mod net;

mod memory;

mod config;

mod route;

mod slots;
