//! Tests of the real binary, over real sockets.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod support;

mod abuse;
mod admin;
mod advice;
mod authorize;
mod backends;
mod batch;
mod cache;
mod callers;
mod cluster;
mod config;
mod console;
mod context;
mod cors;
mod demo;
mod deny;
mod docs;
mod drain;
mod events;
mod faults;
mod grpc;
mod http1;
mod http2;
mod inject;
mod lasting;
mod limits;
mod memory;
mod mesh;
mod observe;
mod peers;
mod reach;
mod reads;
mod reasons;
mod release;
mod released;
mod reload;
mod shed;
mod telemetry;
mod tunnels;
