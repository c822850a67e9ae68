//! An answer in German serves every request whose one first choice is German, whatever its others.

#[cfg(any(test, fuzzing))]
pub mod properties;

use http::HeaderMap;
use http::header::{ACCEPT_LANGUAGE, CONTENT_LANGUAGE};

use crate::http::{StoredResponse, fields};

/// The request as it would be if it accepted only the response's language, if that is a first choice.
pub fn narrowed_to_answer(request: &HeaderMap, answer: &StoredResponse) -> Option<HeaderMap> {
    let response = answer.headers();
    let mut languages = fields::members(&response, &CONTENT_LANGUAGE);
    let language = languages.next().filter(|_| languages.next().is_none())?;
    // A stand-in for another language may still have that one's numbers and currency.
    let choices: Vec<_> = fields::members(request, &ACCEPT_LANGUAGE).filter_map(weighted).collect();
    let own = choices.iter().find(|own| own.0.as_bytes().eq_ignore_ascii_case(language))?;
    accepting_only(language, request).filter(|_| choices.iter().all(|other| other.1 <= own.1))
}

/// The request as it would be if it accepted only its first choice. A tie has none: servers
/// break it by order, each in its own way.
pub fn narrowed_to_first_choice(request: &HeaderMap) -> Option<HeaderMap> {
    let mut choices =
        fields::members(request, &ACCEPT_LANGUAGE).map(weighted).collect::<Option<Vec<_>>>()?;
    choices.sort_by(|a, b| b.1.total_cmp(&a.1));
    let &(language, weight) = choices.first()?;
    let is_clear = weight > choices.get(1).map_or(0.0, |second| second.1) && language != "*";
    accepting_only(language.as_bytes(), request).filter(|_| is_clear)
}

/// Whether the answer is in the one language that `narrowed` accepts, and not a stand-in for it.
pub fn is_of(narrowed: &HeaderMap, answer: &StoredResponse) -> bool {
    let (wanted, given) =
        (narrowed.get(ACCEPT_LANGUAGE), answer.headers().remove(CONTENT_LANGUAGE));
    wanted
        .zip(given)
        .is_some_and(|(wanted, given)| wanted.as_bytes().eq_ignore_ascii_case(given.as_bytes()))
}

fn weighted(member: &[u8]) -> Option<(&str, f32)> {
    match str::from_utf8(member).ok()?.split_once(';') {
        None => Some((str::from_utf8(member).ok()?, 1.0)),
        Some((language, weight)) => {
            let weight = weight.trim().strip_prefix("q=")?.parse().ok()?;
            (0.0..=1.0).contains(&weight).then_some((language.trim(), weight))
        }
    }
}

fn accepting_only(language: &[u8], request: &HeaderMap) -> Option<HeaderMap> {
    let mut narrowed = request.clone();
    narrowed.insert(ACCEPT_LANGUAGE, http::HeaderValue::from_bytes(language).ok()?);
    Some(narrowed)
}
