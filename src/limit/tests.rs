use http::Method;
use http::header::RETRY_AFTER;

use super::*;
use crate::http::{Caller, Dialect};
use crate::route::PathReadings;

fn limits(json: &str, previous: &Limits) -> Limits {
    let mut config = Config::default();
    config.inbound.limits = serde_json::from_str(json).unwrap();
    Limits::new(&config, previous, &Rc::default())
}

fn caller(customer: &str, user: &str) -> Caller {
    Caller { customer: customer.parse().ok(), user: user.parse().ok(), ..Caller::default() }
}

fn with_subject<T>(caller: &Caller, then: impl FnOnce(&LimitSubject<'_>) -> T) -> T {
    let path = PathReadings::of(&Method::GET, "/A/b");
    then(&LimitSubject {
        caller,
        client: std::net::IpAddr::from([10, 0, 0, 1]).into(),
        path: &path,
        route: "a",
    })
}

fn admit(limits: &Limits, caller: &Caller, now: Instant) -> Result<(), Problem> {
    with_subject(caller, |subject| limits.admit(subject, now).map(drop))
}

fn admitted(limits: &Limits, caller: &Caller, now: Instant) -> usize {
    (0..1000).filter(|_| admit(limits, caller, now).is_ok()).count()
}

const THREE: &str = r#"[
    { "name": "total", "rate": "8/m" },
    { "name": "user", "per": ["user"], "rate": "3/s" },
    { "name": "customer", "per": ["customer"], "rate": "5/s" }
]"#;

#[test]
fn a_refused_request_spends_no_other_allowance() {
    let (limits, now) = (limits(THREE, &Limits::default()), Instant::now());
    assert_eq!(admitted(&limits, &caller("acme", "ann"), now), 3);
    assert_eq!(admitted(&limits, &caller("acme", "bob"), now), 2);
    assert_eq!(admitted(&limits, &caller("zeta", "ann"), now), 3);
    assert_eq!(admitted(&limits, &caller("other", "eve"), now), 0);
}

#[test]
fn retry_after_covers_every_limit_that_would_refuse() {
    let (limits, now) = (limits(THREE, &Limits::default()), Instant::now());
    for name in ["a", "b", "c"] {
        admitted(&limits, &caller(name, name), now);
    }
    let refusal = admit(&limits, &caller("a", "a"), now).unwrap_err();
    assert!(refusal.detail().contains("`user`"));
    assert_eq!(refusal.respond(Dialect::Grpc).headers()[RETRY_AFTER], "8");
    assert!(admit(&limits, &caller("a", "a"), now + Duration::from_secs(7)).is_err());
    assert!(admit(&limits, &caller("a", "a"), now + Duration::from_secs(8)).is_ok());
}

#[test]
fn the_rate_holds_over_time() {
    let limits = limits(r#"[{ "name": "a", "rate": "100/s", "burst": 10 }]"#, &Limits::default());
    let start = Instant::now();
    let at = |millis| start + Duration::from_millis(millis);
    let count = (0..=10_000).filter(|&ms| admit(&limits, &Caller::default(), at(ms)).is_ok());
    assert_eq!(count.count(), 10 + 1000);
}

#[test]
fn a_new_rate_hands_out_no_new_burst() {
    let first = limits(r#"[{ "name": "a", "rate": "10/s" }]"#, &Limits::default());
    let (now, anyone) = (Instant::now(), Caller::default());
    assert_eq!(admitted(&first, &anyone, now), 10);
    let fast = limits(r#"[{ "name": "a", "rate": "500/s" }]"#, &first);
    assert_eq!(admitted(&fast, &anyone, now), 0);
    let slow = limits(r#"[{ "name": "a", "rate": "10/m" }]"#, &fast);
    assert_eq!(admitted(&slow, &anyone, now), 0);
    assert_eq!(admitted(&slow, &anyone, now + Duration::from_secs(6)), 1);
}

#[test]
fn a_spent_customer_stays_limited_after_a_million_others() {
    let json = r#"[{ "name": "many", "per": ["customer"], "rate": "2/h" }]"#;
    let (limits, now) = (limits(json, &Limits::default()), Instant::now());
    assert_eq!(admitted(&limits, &caller("acme", ""), now), 2);
    for other in 0..1_000_000 {
        let _ = admit(&limits, &Caller { customer: Some(other.into()), ..Caller::default() }, now);
    }
    assert!(limits.0[0].counts.forget_full(now) <= table::MAX_ROWS);
    assert_eq!(admitted(&limits, &caller("acme", ""), now), 0);
    assert_eq!(limits.0[0].counts.forget_full(now + Duration::from_hours(1)), 0);
}

#[test]
fn a_buckets_name_in_redis_is_that_of_the_first_format() {
    let per = [Per::Path, Per::Route, Per::Ip, Per::User];
    let digest = with_subject(&caller("acme", "ann"), |subject| subject.digest(&per));
    let described =
        b"c\0\0\x04acmeu\0\0\x03anni\0\0\x04\x0a\0\0\x01r\0\0\x01ap\0\0\0/\0\0\x01a/\0\0\x01b";
    assert_eq!(digest.to_be_bytes(), blake3::hash(described).as_bytes()[..16]);
}
