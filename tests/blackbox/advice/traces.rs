//! Advice that depends on what happens within one request.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use super::{advise, parsed, predicted, saving};
use crate::support::{Call, Origin, Sidecar, noise, reply};

/// Makes a call for the request being served, from a service and a path.
type Calls = dyn Fn(&str, &str) -> Call + Send + Sync;
/// The calls that an app makes for the request with this id, one after another.
type Script = fn(&Calls, &str) -> Vec<Call>;

struct Pod {
    sidecar: Sidecar,
    _app: Origin,
}

async fn pod(name: &str, services: &[(&str, SocketAddr)], script: Script) -> Pod {
    let outbound = Arc::<OnceLock<SocketAddr>>::default();
    let own = Arc::clone(&outbound);
    let app = Origin::new(move |seen| {
        let (to, id) = (*own.get().unwrap(), seen.target[1..].to_owned());
        let call = move |service: &str, path: &str| {
            let call = Call::to(to, path).header("host", service);
            ["traceparent", "tracestate"]
                .iter()
                .fold(call, |call, name| call.header(name, seen.header(name)))
        };
        async move {
            for call in script(&call, &id) {
                assert_eq!(call.status().await, 200);
            }
            reply(200, &[("cache-control", "no-store")], "")
        }
    })
    .await;
    let service =
        |(name, address): &(&str, SocketAddr)| format!("{name}: {{ endpoints: ['{address}'] }}");
    let services: Vec<_> = services.iter().map(service).collect();
    let config = format!(
        "name: {name}\nmode: observe\ncontext: {{ keys: [{{ file: mesh.key }}] }}\n\
         inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n\
         outbound: {{ listen: '127.0.0.1:0' }}\nservices: {{ {} }}",
        services.join(", ")
    );
    let sidecar = Sidecar::start_with(&config, |_, home| {
        std::fs::write(home.join("mesh.key"), "k".repeat(32)).unwrap();
    })
    .await;
    outbound.set(sidecar.outbound()).unwrap();
    Pod { sidecar, _app: app }
}

async fn requests(pod: &Pod) {
    for id in 0..40 {
        assert_eq!(pod.sidecar.get(&format!("/{id}")).status().await, 200);
    }
}

/// `api` looks something up, and then calls `deals`, which looks it up again.
async fn chain(users: &Origin, again: Script) -> (Pod, Pod) {
    let deals = pod("deals", &[("users", users.address)], again).await;
    let services = [("users", users.address), ("deals", deals.sidecar.inbound())];
    let script: Script =
        |call, id| vec![call("users", &format!("/users/{id}")), call("deals", &format!("/{id}"))];
    let api = pod("api", &services, script).await;
    requests(&api).await;
    (api, deals)
}

fn advice_of(pods: &[&Pod], flags: &[&str]) -> String {
    advise(&pods.iter().map(|pod| pod.sidecar.address("admin")).collect::<Vec<_>>(), flags)
}

#[tokio::test]
async fn a_search_before_a_lookup_is_named_and_the_prediction_holds_either_way() {
    for flags in [&[][..], &["--read-only", "/search"]] {
        let users = Origin::echoing("x-none").await;
        let script: Script = |call, id| {
            vec![
                call("users", "/search").method("POST").body(id.to_owned()),
                call("users", "/plans"),
            ]
        };
        let api = pod("api", &[("users", users.address)], script).await;
        requests(&api).await;

        let advice = advice_of(&[&api], flags);
        let saved = saving(&[&api.sidecar], &advice, async || requests(&api).await).await;
        assert_eq!(
            advice.contains("it needs `read_only`: ask again with `--read-only '/search'`"),
            flags.is_empty(),
            "{advice}"
        );
        assert_eq!(saved > 45.0, !flags.is_empty());
    }
}

#[tokio::test]
async fn a_large_answer_travels_as_predicted_or_the_advice_says_why_not() {
    let again: Script = |call, id| vec![call("users", &format!("/users/{id}"))];
    let users =
        Origin::new(|_| async { reply(200, &[], r#"{"role":"member"},"#.repeat(600)) }).await;
    let (api, deals) = chain(&users, again).await;
    let advice = advice_of(&[&api, &deals], &[]);
    assert!(
        saving(&[&api.sidecar, &deals.sidecar], &advice, async || requests(&api).await).await
            > 33.0
    );

    let users = Origin::new(|_| async { reply(200, &[], noise(10_000)) }).await;
    let (api, deals) = chain(&users, again).await;
    let advice = advice_of(&[&api, &deals], &[]);
    assert!(
        advice.contains(
            "GET /users/{id} of users repeats within a trace, but is too large to travel"
        ),
        "{advice}"
    );
    assert!(predicted(&advice) == 0.0 && parsed(&advice)["services"].is_null());
}

#[tokio::test]
async fn a_header_that_differs_between_two_services_is_named() {
    let users = Origin::echoing("x-none").await;
    let again: Script = |call, id| {
        vec![call("users", &format!("/users/{id}")).header("accept", "application/json")]
    };
    let (api, deals) = chain(&users, again).await;

    let advice = advice_of(&[&api, &deals], &[]);
    assert!(
        advice.contains("`accept` splits the key of GET /users/{id} of users within a trace"),
        "{advice}"
    );
}
