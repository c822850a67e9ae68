//! What must hold of any text in a config.

use super::manifest;
use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use http::Method;

use super::document::Document;
use super::{
    BulkRequest, Config, FieldName, HumanDuration, Jwks, Listen, Percent, Pointer, Policy, Rate,
    Ratio, RedisUrl, Size, Timeout, Url, Variables, settings, validate,
};
use super::{PolicyHome, PolicyKind};
use crate::route::{Address, Identity, PathReadings, Pattern, Peers, Wildcard};

/// What `check --print` shows means the same when it is read again.
fn survives_printing<T: FromStr + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

/// As each kind of value, as a whole config, and as a policy.
pub fn config(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    for check in [
        survives_printing::<Address>,
        survives_printing::<BulkRequest>,
        survives_printing::<FieldName>,
        survives_printing::<Identity>,
        survives_printing::<Listen>,
        survives_printing::<Peers>,
        survives_printing::<Percent>,
        survives_printing::<Pointer>,
        survives_printing::<Rate>,
        survives_printing::<Ratio>,
        survives_printing::<Size>,
        survives_printing::<HumanDuration>,
        survives_printing::<Timeout>,
        survives_printing::<Wildcard>,
    ] {
        check(text);
    }
    // These are printed without their secrets.
    let _ = (
        text.parse::<Url>().map(|own| own.to_string()),
        text.parse::<RedisUrl>().map(|own| own.to_string()),
    );
    let _ = text.parse::<Jwks>();

    let json = match Document::parse(Path::new("fuzz.yaml"), text.to_owned()) {
        Ok(document) => (&document.root).into(),
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let _ = Policy::checked(
        &json,
        PolicyHome { trust_domain: "a", namespace: "b" },
        &Config::default(),
    );
    if let Ok(config) = settings::<Config>(&json, Variables::Literal)
        && validate::check(&config).is_ok()
    {
        let in_effect = config.in_effect();
        assert!(in_effect.inbound.limits.len() <= config.inbound.limits.len());
    }
}

/// A pattern, and on the next line a path. A rule covers at least what a route of the same pattern does.
pub fn route_pattern(input: &[u8]) {
    let Some((pattern, path)) = str::from_utf8(input).ok().and_then(|text| text.split_once('\n'))
    else {
        return;
    };
    survives_printing::<Pattern>(pattern);
    let Ok(pattern) = pattern.parse::<Pattern>() else { return };
    let (readings, patterns) = (PathReadings::of(&Method::GET, path), [pattern.clone()]);
    let may_be = readings.may_be(&patterns);
    assert!(may_be || !readings.is_likely(&patterns));
    assert!(may_be || !readings.is_surely(&patterns));
    if pattern.matches(&Method::GET, path) {
        assert!(may_be);
        assert_eq!(pattern.arguments(path).count(), pattern.parameters().count());
    }
}

/// A manifest that is written and read again is the same.
pub fn manifest(input: &[u8]) {
    let read = |text: &str| manifest::read(text, 1, manifest::RepeatedKeys::LastWins).ok();
    let objects = str::from_utf8(input).ok().and_then(read).unwrap_or_default();
    for object in objects.into_iter().filter(serde_json::Value::is_object) {
        assert_eq!(read(&manifest::to_yaml(&object)), Some(vec![object]));
    }
}

/// No usable key takes a signature of zeros, and what a variable holds is never expanded again.
pub fn keys_and_variables(input: &[u8]) {
    for key in Jwks::read(input).map(|own| own.usable).unwrap_or_default() {
        let Ok(key) = jsonwebtoken::DecodingKey::from_jwk(&key) else { continue };
        for algorithm in key.family().algorithms() {
            let verdict = jsonwebtoken::crypto::verify(&"A".repeat(86), input, &key, *algorithm);
            assert!(!verdict.unwrap_or(false));
        }
    }
    let text = String::from_utf8_lossy(input);
    let lookup = |name: &str| {
        assert!(text.contains(name));
        Some("${\u{1}NEVER\u{1}}".to_owned())
    };
    let _ = super::variables::expand(&text, lookup);
}
