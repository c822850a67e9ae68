//! What must hold of any `Accept-Language`.

use http::header::ACCEPT_LANGUAGE;

use super::narrowed_to_first_choice;
use crate::http::properties::as_headers;

/// Beside a language of full weight, no other is the one first choice.
pub fn accept_language(input: &[u8]) {
    let request = as_headers(&[b"fi\n", input].concat(), &[ACCEPT_LANGUAGE]);
    assert!(narrowed_to_first_choice(&request).is_none_or(|own| own[ACCEPT_LANGUAGE] == "fi"));
}
