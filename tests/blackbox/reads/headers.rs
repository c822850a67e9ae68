//! What `exact` leaves out, and which stored answers fit a call.

use super::{MINUTE, calling, sent_for_two};
use crate::support::{Origin, Sidecar, nearside, reply};

const IGNORING: &str = "ignore_headers: [X-Experiment-*, x-debug], ignore_cookies: [_ga*, theme]";

/// Whether a call with the second value of a header gets the answer to one with the first.
async fn share(sidecar: &Sidecar, row: usize, name: &str, values: [&str; 2]) -> bool {
    let call = |value| sidecar.call(&format!("/{row}")).header(name, value).text();
    call(values[0]).await == call(values[1]).await
}

#[tokio::test]
async fn exact_leaves_out_tracers_ids_and_what_the_route_ignores_and_nothing_else() {
    let users = Origin::counting(&[]).await;
    let sidecar = calling(&users, &format!("{{ match: '/**', {IGNORING}, {MINUTE} }}")).await;
    let rows = [
        ("newrelic", ["1", "2"], true),
        ("sw8", ["1", "2"], true),
        ("cf-ray", ["1", "2"], true),
        ("x-amz-cf-id", ["1", "2"], true),
        ("x-request-start", ["1", "2"], true),
        ("baggage", ["sentry-trace_id=1,plan=a", "plan=a,sentry-trace_id=2"], true),
        ("baggage", ["sentry-trace_id=1,plan=a", "sentry-trace_id=1,plan=b"], false),
        ("baggage", ["plan=sentry-a", "plan=sentry-b"], false),
        ("x-forwarded-for", ["127.0.0.1", "127.0.0.2"], false),
        ("x-experiment-color", ["1", "2"], true),
        ("x-debug", ["1", "2"], true),
        ("x-debug-user", ["1", "2"], false),
        ("cookie", ["_ga=1; id=ann; theme=a", "id=ann; _ga_X=2"], true),
        ("cookie", ["_ga=1; id=ann", "_ga=1; id=bob"], false),
        ("cookie", ["id=_ga1", "id=_ga2"], false),
    ];

    for (row, (name, values, is_shared)) in rows.into_iter().enumerate() {
        assert_eq!(share(&sidecar, row, name, values).await, is_shared, "{name}: {values:?}");
        assert!(users.seen().iter().any(|seen| seen.header(name) == values[0]), "{name} is sent");
    }
}

#[tokio::test]
async fn vary_counts_even_for_what_is_ignored() {
    let users = Origin::counting(&[("vary", "x-debug, cookie, cf-ray")]).await;
    let sidecar = calling(&users, &format!("{{ match: '/**', {IGNORING}, {MINUTE} }}")).await;

    for (row, name) in ["x-debug", "cookie", "cf-ray"].into_iter().enumerate() {
        assert!(!share(&sidecar, row, name, ["theme=a", "theme=b"]).await, "{name}");
    }
}

#[test]
fn a_route_that_could_give_one_callers_answer_to_another_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (keys, cause) in [
        ("ignore_headers: [Authorization]", "`authorization`"),
        ("ignore_headers: [auth*]", "`authorization`"),
        ("ignore_headers: ['*']", "who is asking"),
        ("ignore_cookies: ['*']", "who is asking"),
        ("ignore_cookies: ['_ga, _gid']", "is not a name"),
        ("graphql: { operations: ['Home*'] }", "no operation can have this name"),
        ("graphql: true", "write `{}`"),
        ("ignore_headers: [cookie]", "`cookie`"),
        ("ignore_headers: [x-*]", "`x-customer-id`"),
        ("ignore_cookies: [sess*]", "`session`"),
        ("graphql: {}, read_only: true", "remove `read_only`"),
    ] {
        let yaml = format!(
            "version: 1\n\
             caller: {{ customer: {{ header: x-customer-id }}, user: {{ cookie: session }} }}\n\
             services:\n  a:\n    routes:\n      - {{ match: /a, {MINUTE}, {keys} }}"
        );
        std::fs::write(&file, yaml).unwrap();
        let output = nearside().arg("check").arg(file.path()).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(cause), "{keys}\n{error}");
    }
}

#[test]
fn leaving_out_what_looks_like_a_credential_gets_a_warning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (keys, warns) in [
        ("ignore_cookies: [connect.*]", true),
        ("ignore_cookies: [my_session]", true),
        ("ignore_headers: [x-tenant]", true),
        ("ignore_headers: [user-agent, x-span-id], ignore_cookies: [_ga*, _gid, sidebar]", false),
    ] {
        let yaml = format!(
            "version: 1\nservices: {{ a: {{ routes: [{{ match: /a, {MINUTE}, {keys} }}] }} }}"
        );
        std::fs::write(&file, yaml).unwrap();
        let output = nearside().arg("check").arg(file.path()).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() && said.contains("who is asking") == warns,
            "{keys}\n{said}"
        );
    }
}

#[tokio::test]
async fn a_compressed_answer_fits_whoever_accepts_its_coding() {
    let users =
        Origin::counting(&[("vary", "accept-encoding"), ("content-encoding", "gzip")]).await;
    let routes = format!("{{ match: '/**', share: everyone, {MINUTE} }}");
    let sidecar = calling(&users, &routes).await;
    let rows = [
        ("br, GZIP;q=0.5", true),
        ("*", true),
        ("br", false),
        ("identity", false),
        ("", false),
        ("gzip;q=0", false),
        ("*, gzip; q=0.000", false),
        ("*;q=0", false),
    ];

    for (row, (accepted, is_shared)) in rows.into_iter().enumerate() {
        let values = ["gzip", accepted];
        assert_eq!(share(&sidecar, row, "accept-encoding", values).await, is_shared, "{accepted}");
    }
}

#[tokio::test]
async fn the_first_age_counts_an_invalid_one_is_ignored_and_dates_are_in_any_case() {
    const HOUR: (&str, &str) = ("cache-control", "max-age=3600");
    const ROWS: [(&[(&str, &str)], usize); 7] = [
        (&[HOUR, ("age", "0, 7200")], 1),
        (&[HOUR, ("age", "7200, 0")], 2),
        (&[HOUR, ("age", "7200"), ("age", "0")], 2),
        (&[HOUR, ("age", "old")], 1),
        (&[HOUR, ("age", "99999999999999999999999")], 2),
        (&[("expires", "FRI, 01 jan 2100 00:00:00 gmt")], 1),
        (&[("expires", "SAT, 01 jan 2000 00:00:00 gmt")], 2),
    ];
    let users = Origin::new(|seen| async move {
        reply(200, ROWS[seen.target[1..].parse::<usize>().unwrap()].0, "")
    });
    let users = users.await;
    let sidecar = calling(&users, "{ match: '/**', cache: {} }").await;

    for (row, (headers, sent)) in ROWS.into_iter().enumerate() {
        let call = sidecar.call(&format!("/{row}"));
        assert_eq!(sent_for_two(&users, call).await.len(), sent, "{headers:?}");
    }
}
