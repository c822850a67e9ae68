//! Tests on the Kubernetes cluster that `KUBECONFIG` names. They install and uninstall the chart.
//!
//! `NEARSIDE_IMAGE` is the image of deploy/Dockerfile. `NEARSIDE_PEER_IMAGE`, `NEARSIDE_NGINX_IMAGE`
//! and `NEARSIDE_REDIS_IMAGE` are those of the Dockerfiles here. `NEARSIDE_RELEASED_IMAGE` and the
//! directory `NEARSIDE_RELEASED_CHART` are the last release's. `NEARSIDE_FIREWALL_IMAGE` is that of
//! examples/firewall. The cluster must have every image. `NEARSIDE_GATEWAY_API` is a file or a
//! directory with Gateway API's definitions.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

#[expect(dead_code, reason = "the tests of one process use the rest")]
#[path = "../blackbox/support/browser.rs"]
mod browser;
mod pages;
mod support;

mod access;
mod capture;
mod chart;
mod console;
mod doctor;
mod examples;
mod injection;
mod outage;
mod platforms;
mod policy;
mod rollout;
mod routes;
mod upgrade;
