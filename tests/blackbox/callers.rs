//! Who a request is from: cookies, queries and tokens.

use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::KeyPair;
use base64::Engine;
use serde_json::json;

use crate::support::{
    Authority, Call, DeadPort, Key, Origin, Program, Sidecar, eventually, reply, unix_time,
};

fn config(app: &Origin, caller: &str, limits: &str) -> String {
    format!(
        "caller: {{ {caller} }}\n\
         inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}], limits: [{limits}] }}"
    )
}

async fn with_key(key: &Key, config: &str) -> Sidecar {
    Sidecar::start_with(config, |_, home| {
        std::fs::write(home.join("jwks.json"), key.jwks()).unwrap();
    })
    .await
}

async fn admitted(call: Call) -> usize {
    crate::support::all(vec![call; 6]).await.iter().filter(|answer| answer.status == 200).count()
}

const PER_CUSTOMER: &str = "{ name: a, per: [customer], rate: 2/d, missing: { rate: 1/d }, \
                            plans: { pro: { rate: 4/d } } }";

#[tokio::test]
async fn a_cookie_or_a_query_names_a_caller_but_only_from_a_trusted_peer() {
    let app = Origin::counting(&[]).await;
    let caller = "customer: [{ cookie: org }, { query: org }], plan: { query: plan }";
    let sidecar = Sidecar::start(&config(&app, caller, PER_CUSTOMER)).await;

    assert_eq!(admitted(sidecar.get("/").header("cookie", "orgs=x; org=\"a b\"")).await, 2);
    assert_eq!(admitted(sidecar.get("/?x=1&org=a+b")).await, 0);
    assert_eq!(admitted(sidecar.get("/?org=c&plan=pro")).await, 4);
    assert_eq!(admitted(sidecar.get("/?org=d&%6Frg=e")).await, 1);
    assert_eq!(admitted(sidecar.get("/?org=a%0D%0Ab")).await, 0);

    let caller = format!("{caller}, trust: {{ identity: [] }}");
    let wary = Sidecar::start(&config(&app, &caller, PER_CUSTOMER)).await;
    assert_eq!(admitted(wary.get("/?org=a&plan=pro")).await, 1);
}

#[tokio::test]
async fn a_good_token_names_its_caller_from_any_peer_and_a_bad_one_nobody() {
    let (app, key) = (Origin::counting(&[]).await, Key::new("k"));
    let caller = "customer: { claim: /org/id }, plan: { claim: plan }, trust: { identity: [] }, \
                  jwt: { jwks: jwks.json }";
    let sidecar = with_key(&key, &config(&app, caller, PER_CUSTOMER)).await;
    let pro = |id| json!({ "org": { "id": id }, "plan": "pro" });

    let token = key.token(&pro(7));
    assert_eq!(sidecar.get("/").bearer(&token).status().await, 200);
    assert_eq!(admitted(sidecar.get("/").bearer(&token)).await, 3);
    assert_eq!(sidecar.metric("nearside_jwt_signature_checks_total", &[]).await, 1);
    assert_eq!(app.seen()[0].header("authorization"), format!("Bearer {token}"));

    assert_eq!(admitted(sidecar.get("/").bearer(&Key::new("k").token(&pro(8)))).await, 1);
    assert_eq!(admitted(sidecar.get("/")).await, 0);
}

#[tokio::test]
async fn a_required_token_is_refused_with_401_and_the_reason() {
    let (app, key) = (Origin::counting(&[]).await, Key::new("k"));
    let caller = "jwt: { jwks: jwks.json, issuer: id, audience: api, required: true, except: /open/**, \
                  algorithms: [EdDSA, RS256], from: [{ header: authorization }, { cookie: jwt }] }";
    let sidecar = with_key(&key, &config(&app, caller, "")).await;
    let headed = |header| key.signed(&header, &json!({}));

    for (token, reason) in [
        ("nonsense".to_owned(), "not a signed JWT"),
        (headed(json!({ "alg": "none" })), "not a signed JWT"),
        (headed(json!({ "alg": "EdDSA", "crit": ["b64"] })), "not a signed JWT"),
        (key.token(&json!({ "exp": null })), "with an `exp`"),
        (key.token(&json!({ "nbf": "soon" })), "not a signed JWT"),
        (headed(json!({ "alg": "HS256", "kid": "k" })), "algorithm"),
        (headed(json!({ "alg": "ES256", "kid": "k" })), "algorithm"),
        (headed(json!({ "alg": "RS256", "kid": "k" })), "not one of the issuer's"),
        (Key::new("other").token(&json!({})), "not one of the issuer's"),
        (Key::new("k").token(&json!({})), "signature"),
        (key.token(&json!({ "iss": "else" })), "issuer"),
        (key.token(&json!({ "iss": null })), "issuer"),
        (key.token(&json!({ "aud": "web" })), "audience"),
        (key.token(&json!({ "aud": null })), "audience"),
        (key.token(&json!({ "exp": unix_time() - 60 })), "expired"),
        (key.token(&json!({ "nbf": unix_time() + 300 })), "not valid yet"),
    ] {
        let refusal = sidecar.get("/").bearer(&token).await;
        assert_eq!(
            refusal.header("www-authenticate"),
            r#"Bearer error="invalid_token""#,
            "{reason}"
        );
        assert!(refusal.status == 401 && refusal.text().contains(reason), "{reason}: {refusal:?}");
    }
    assert_eq!(sidecar.get("/open/../me").await.header("www-authenticate"), "Bearer");
    let grpc = sidecar.get("/a.B/C").method("POST").header("content-type", "application/grpc");
    assert_eq!(grpc.over_h2().await.header("grpc-status"), "16");
    assert_eq!(app.calls(), 0);

    let cookie = format!("jwt={}", key.token(&json!({})));
    assert_eq!(sidecar.get("/").header("cookie", &cookie).status().await, 200);
    assert_eq!(sidecar.get("/open/a").status().await, 200);
}

#[tokio::test]
async fn a_new_key_works_at_once_a_withdrawn_one_stops_and_an_outage_changes_nothing() {
    let (app, old, new) = (Origin::counting(&[]).await, Key::new("old"), Key::new("new"));
    let published = Arc::new(Mutex::new((200, old.jwks())));
    let served = Arc::clone(&published);
    let issuer = Origin::new(move |_| {
        let (status, body) = served.lock().unwrap().clone();
        async move { reply(status, &[], body) }
    })
    .await;
    let caller = format!("jwt: {{ jwks: 'http://{issuer}/jwks', required: true }}");
    let sidecar = Sidecar::start(&config(&app, &caller, "")).await;
    let [old_token, new_token] =
        [&old, &new].map(|key| sidecar.get("/").bearer(&key.token(&json!({}))));
    assert_eq!(old_token.clone().status().await, 200);

    *published.lock().unwrap() = (200, new.jwks());
    assert_eq!(admitted(new_token.clone()).await, 6);
    assert!(issuer.calls() <= 3);

    assert_eq!(old_token.status().await, 401);

    // Its key may be the issuer's next one, so its owner must not be told to log in again.
    *published.lock().unwrap() = (500, String::new());
    let next = sidecar.get("/").bearer(&Key::new("next").token(&json!({})));
    assert_eq!([next.clone().status().await, next.status().await], [503, 503]);
    sidecar.await_log("cannot fetch the JWKS").await;
    assert_eq!(new_token.status().await, 200);
}

#[tokio::test]
async fn a_changed_key_file_is_followed() {
    let (app, old, new) = (Origin::counting(&[]).await, Key::new("k"), Key::new("k"));
    let sidecar =
        with_key(&old, &config(&app, "jwt: { jwks: jwks.json, required: true }", "")).await;
    let [old_token, new_token] =
        [&old, &new].map(|key| sidecar.get("/").bearer(&key.token(&json!({}))));
    assert_eq!(old_token.clone().status().await, 200);

    std::fs::write(sidecar.path("jwks.json"), new.jwks()).unwrap();

    eventually("the new key", async || new_token.clone().status().await == 200).await;
    assert_eq!(old_token.status().await, 401);
}

#[tokio::test]
async fn with_no_keys_yet_a_token_gets_503_and_not_401() {
    let (app, issuer) = (Origin::counting(&[]).await, DeadPort::new());
    let caller = format!("jwt: {{ jwks: 'http://{}/', required: true }}", issuer.address);
    let sidecar = Sidecar::start(&config(&app, &caller, "")).await;

    let refusal = sidecar.get("/").bearer(&Key::new("k").token(&json!({}))).await;

    assert_eq!((refusal.status, refusal.header("retry-after").as_str()), (503, "1"));
}

#[tokio::test]
async fn tokens_of_one_customer_share_its_cached_answers() {
    let (users, key) = (Origin::counting(&[]).await, Key::new("k"));
    let yaml = Sidecar::calling_config(&users, "share: customer, cache: { ttl: 1m }").replace(
        "{ header: x-customer-id }",
        "{ claim: org }, jwt: { jwks: jwks.json, required: true }",
    );
    let sidecar = with_key(&key, &yaml).await;
    let call = |key: &Key, org, user| {
        sidecar.call("/").bearer(&key.token(&json!({ "org": org, "sub": user })))
    };

    assert_eq!(call(&key, "acme", "ann").text().await, "1");
    assert_eq!(call(&key, "acme", "bob").text().await, "1");
    assert_eq!(call(&key, "zeta", "ann").text().await, "2");
    assert_eq!(call(&Key::new("k"), "acme", "eve").text().await, "3");
}

#[tokio::test]
#[ignore = "needs python3 with PyJWT and cryptography"]
async fn every_algorithm_of_a_real_issuer_verifies_with_keys_fetched_over_tls() {
    let (app, home) = (Origin::counting(&[]).await, tempfile::tempdir().unwrap());
    Authority::new("issuer").issue_into(home.path(), "127.0.0.1");
    let (_issuer, address) =
        Program::serve(&format!("python3 issuer.py {}", home.path().display()));
    let tokens = std::fs::read_to_string(home.path().join("tokens")).unwrap();
    let jwt =
        |more: &str| format!("jwt: {{ jwks: 'https://{address}/jwks', required: true, {more} }}");

    let ca = format!("ca: '{}/ca.crt'", home.path().display());
    let sidecar = Sidecar::start(&config(&app, &jwt(&ca), "")).await;
    for token in tokens.lines() {
        assert_eq!(sidecar.get("/").bearer(token).status().await, 200, "{token}");
    }
    assert_eq!(app.calls(), 9);

    let wary = Sidecar::start(&config(&app, &jwt(""), "")).await;
    let error = wary.await_log("cannot fetch the JWKS").await;
    assert!(error["error"].as_str().unwrap().contains("UnknownIssuer"), "{error}");
}

#[tokio::test]
async fn a_call_with_anothers_token_that_cannot_be_verified_does_not_inherit_the_caller() {
    let (users, key) = (Origin::counting(&[]).await, Key::new("k"));
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let yaml = Sidecar::calling_config(&users, "share: customer, cache: { ttl: 1m }").replace(
        "{ header: x-customer-id }",
        "{ claim: org }, jwt: { jwks: jwks.json, audience: api }",
    );
    let ports = format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}");
    let sidecar =
        with_key(&key, &format!("{yaml}context: {{ keys: [{{ file: jwks.json }}] }}\n{ports}"))
            .await;
    let token = |org, audience| key.token(&json!({ "org": org, "aud": audience }));
    let served = tokio::spawn(sidecar.get("/").bearer(&token("acme", "api")).status());
    app.await_calls(1).await;
    let call = |token: &str| {
        sidecar.call("/me").header("tracestate", app.seen()[0].header("tracestate")).bearer(token)
    };

    assert_eq!(call(&token("zeta", "users")).text().await, "1");
    assert_eq!(call(&token("acme", "api")).text().await, "2");
    assert_eq!(call(&token("acme", "users")).text().await, "2");
    assert_eq!(call("the-apps-own").text().await, "2");
    gate.open();
    assert_eq!(served.await.unwrap(), 200);
}

#[tokio::test]
async fn two_cookies_of_one_name_reach_the_app_and_share_nothing_with_either_caller() {
    let (users, app) = (Origin::counting(&[]).await, Origin::echoing("cookie").await);
    let sources = "[{ cookie: uid }, { header: x-user-id }]";
    let front = Sidecar::start(&config(&app, &format!("user: {sources}"), "")).await;
    assert_eq!(
        front.get("/logout").header("cookie", "uid=new; uid=old").text().await,
        "uid=new; uid=old"
    );

    for share in ["user", "customer"] {
        let yaml =
            Sidecar::calling_config(&users, &format!("share: {share}, cache: {{ ttl: 1m }}"));
        let sidecar = Sidecar::start(&yaml.replace("{ header: x-user-id }", sources)).await;
        let call = |cookie| {
            sidecar.call("/me").customer("acme").user("new").header("cookie", cookie).text()
        };
        let own = call("uid=new").await;
        assert_eq!(call("uid=new; uid=new").await, own);
        let (mixed, reversed) = (call("uid=new; uid=old").await, call("uid=old; uid=new").await);
        assert!(mixed != own && reversed != own && mixed != reversed);
    }
}

#[tokio::test]
async fn required_claims_tell_one_apps_token_from_anothers_without_an_audience() {
    let (app, key) = (Origin::counting(&[]).await, Key::new("k"));
    let caller = "jwt: { jwks: jwks.json, required: true, claims: { client_id: [web, 7], scope: read, /realm/roles: admin } }";
    let sidecar = with_key(&key, &config(&app, caller, "")).await;
    for (changes, status) in [
        (json!({}), 200),
        (json!({ "client_id": 7 }), 200),
        (json!({ "client_id": "other" }), 401),
        (json!({ "client_id": "web other" }), 401),
        (json!({ "client_id": null }), 401),
        (json!({ "scope": "reader" }), 401),
        (json!({ "realm": { "roles": ["user"] } }), 401),
    ] {
        let mut claims = json!({ "aud": null, "client_id": "web", "scope": "openid read", "realm": { "roles": ["user", "admin"] } });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        assert_eq!(
            sidecar.get("/").bearer(&key.token(&claims)).status().await,
            status,
            "{changes}"
        );
    }
}

#[tokio::test]
async fn keys_work_as_issuers_really_write_them_and_one_that_cannot_is_named() {
    let (app, key) = (Origin::counting(&[]).await, Key::new("k"));
    let x =
        base64::prelude::BASE64_STANDARD.encode([&[0, 0], key.1.public_key().as_ref()].concat());
    let keys = json!({ "keys": [
        { "kty": "OKP", "crv": "Ed25519", "kid": "k", "x": x, "alg": "Ed25519", "x5c": null },
        { "kty": "RSA", "kid": "short", "n": "AQAB", "e": "AQAB" },
        { "kty": "RSA", "kid": "secret", "use": "enc", "alg": "RSA-OAEP" },
    ] })
    .to_string();
    let served = keys.clone();
    let issuer = Origin::new(move |_| std::future::ready(reply(200, &[], served.clone()))).await;
    for jwks in ["jwks.json".to_owned(), format!("http://{issuer}/")] {
        let yaml = config(&app, &format!("jwt: {{ jwks: '{jwks}', required: true }}"), "");
        let sidecar = Sidecar::start_with(&yaml, |_, home| {
            std::fs::write(home.join("jwks.json"), &keys).unwrap();
        })
        .await;
        assert_eq!(sidecar.get("/").bearer(&key.token(&json!({}))).status().await, 200);
        sidecar.await_log("the issuer's key `short` cannot be used: an RSA key needs").await;
        assert_eq!(sidecar.logged("the issuer's key").len(), 1);
    }
}

#[tokio::test]
async fn a_header_from_an_untrusted_gateway_is_counted_and_logged_with_the_remedy() {
    let app = Origin::echoing("x-customer-id").await;
    let caller = "customer: { header: x-customer-id }, trust: { identity: [10.0.0.0/8] }";
    let sidecar = Sidecar::start(&config(&app, caller, "")).await;

    sidecar.get("/").await;
    assert_eq!(sidecar.get("/").customer("acme").text().await, "");

    let line = sidecar.await_log("removed a caller header").await.to_string();
    assert!(
        line.contains("caller.trust.identity")
            && line.contains("127.0.0.1")
            && !line.contains("acme")
    );
    assert_eq!(
        sidecar.metric("nearside_untrusted_caller_headers_total", &["x-customer-id"]).await,
        1
    );
}

#[tokio::test]
async fn a_second_cookie_does_not_lift_a_limit_that_spares_the_unnamed() {
    let app = Origin::counting(&[]).await;
    let limit = "{ name: each, per: [customer], rate: 2/d, missing: unlimited }";
    let sidecar = Sidecar::start(&config(&app, "customer: { cookie: org }", limit)).await;
    assert_eq!(admitted(sidecar.get("/").header("cookie", "org=a; org=b")).await, 2);
    assert!(admitted(sidecar.get("/")).await > 4);
}

#[tokio::test]
async fn an_issuer_can_withdraw_its_last_key_and_an_empty_one_verifies_nothing() {
    let (app, key) = (Origin::counting(&[]).await, Key::new("k"));
    let published = Arc::new(Mutex::new(key.jwks()));
    let own = Arc::clone(&published);
    let issuer =
        Origin::new(move |_| std::future::ready(reply(200, &[], own.lock().unwrap().clone())))
            .await;
    let jwt = format!(
        "jwt: {{ jwks: 'http://{issuer}/', required: true, refresh: 1s, from: [{{ header: authorization }}, {{ cookie: t }}] }}"
    );
    let (sidecar, token) = (Sidecar::start(&config(&app, &jwt, "")).await, key.token(&json!({})));
    let by_cookie = || sidecar.get("/").header("cookie", &format!("t={token}"));
    assert_eq!(by_cookie().header("authorization", "Basic YTpi").status().await, 200);
    assert_eq!(by_cookie().bearer("not.a.token x").status().await, 401);

    *published.lock().unwrap() =
        json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": "" }] }).to_string();
    sidecar.await_log("the issuer's key number 1 cannot be used: `x` is too short").await;
    eventually("a refusal", async || by_cookie().status().await != 200).await;
}
