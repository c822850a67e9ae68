//! Tests on the Kubernetes cluster that `KUBECONFIG` names. They install and uninstall the chart.
//!
//! `NEARSIDE_IMAGE` is the image of deploy/Dockerfile, and `NEARSIDE_PEER_IMAGE` that of
//! tests/cluster/Dockerfile. The cluster must have both.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod support;

mod capture;
mod chart;
mod injection;
mod outage;
mod policy;
mod rollout;
