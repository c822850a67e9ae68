//! Advice on the headers and cookies of real callers.

use serde_json::json;

use super::{advice_of, observing, parsed, saving};
use crate::support::{Origin, reply};

#[tokio::test]
async fn an_analytics_cookie_is_left_out_unless_the_answer_depends_on_it() {
    let users = Origin::new(|seen| async move {
        reply(
            200,
            &[],
            if seen.target == "/experiment" {
                seen.header("cookie").to_owned()
            } else {
                String::new()
            },
        )
    })
    .await;
    let sidecar = observing(&users, "[]").await;
    let traffic = async || {
        for number in 0..60 {
            let cookies = format!("session={}; _ga_X1=GS1.{number}", number % 2);
            for path in ["/reviews", "/experiment"] {
                sidecar.call(path).header("cookie", &cookies).await;
            }
        }
    };
    traffic().await;

    let advice = advice_of(&sidecar, &[]);
    let routes = parsed(&advice)["services"]["users"]["routes"].take();
    assert_eq!(
        json!([routes[0]["match"], routes[0]["ignore_cookies"], routes[1]]),
        json!(["GET /reviews", ["_ga_*"], null])
    );
    assert!(advice.contains("`ignore_cookies` leaves out `_ga_*`"), "{advice}");
    assert!(saving(&[&sidecar], &advice, traffic).await > 45.0);
}

#[tokio::test]
async fn an_unknown_cookie_is_named_among_users_tokens_and_the_route_that_it_offers_works() {
    let users = Origin::echoing("authorization").await;
    let sidecar = observing(&users, "[]").await;
    let traffic = async || {
        for number in 0..60 {
            let cookie = format!("theme=dark; seen={number}; _ga={number}");
            sidecar.call("/me").bearer(&(number % 5).to_string()).header("cookie", &cookie).await;
        }
    };
    traffic().await;

    let advice = advice_of(&sidecar, &[]);
    assert!(
        advice.contains("The cookie `seen` splits the cache key of GET /me of users"),
        "{advice}"
    );
    assert!(!advice.contains("authorization") && parsed(&advice)["services"].is_null());
    let offered =
        advice.lines().find_map(|line| line.find("{ match:").map(|at| &line[at..])).unwrap();
    let config = std::fs::read_to_string(sidecar.path("nearside.yaml")).unwrap();
    sidecar
        .reload(
            &config.replace("routes: []", &format!("routes: [{}]", offered.replace("10s", "5m"))),
        )
        .await;
    traffic().await;
    sidecar.await_metric("nearside_observed_calls_total", &["same"], 55).await;
    let advice = advice_of(&sidecar, &[]);
    assert!(
        advice.contains("GET /me of users has held up") && !advice.contains("splits"),
        "{advice}"
    );
}

#[tokio::test]
async fn what_may_name_a_visitor_is_never_offered_for_leaving_out() {
    let users = Origin::echoing("x-none").await;
    let sidecar = observing(&users, "[]").await;
    for number in 0..30 {
        for (path, cookie) in [("/a", "connect.sid"), ("/b", "ajs_anonymous_id")] {
            sidecar.call(path).header("cookie", &format!("{cookie}={number}")).await;
        }
        sidecar.call("/c").header("x-tenant-id", &number.to_string()).await;
    }

    let advice = advice_of(&sidecar, &[]);
    assert_eq!(advice.matches("so it has to stay").count(), 3, "{advice}");
    assert!(!advice.contains("ignore_"), "{advice}");
}
