//! A name or a header's value, in which `*` is any text.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wildcard(String);

impl Wildcard {
    pub fn new(text: &str) -> Self {
        Self(text.to_ascii_lowercase())
    }

    /// Ignores case.
    pub fn matches(&self, text: &[u8]) -> bool {
        Self::matches_in_case(&self.0, &text.to_ascii_lowercase())
    }

    pub fn matches_in_case(wildcard: &str, text: &[u8]) -> bool {
        let mut parts = wildcard.split('*').map(str::as_bytes);
        let Some(mut rest) = text.strip_prefix(parts.next().unwrap_or_default()) else {
            return false;
        };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        for part in parts {
            let Some(at) = memchr::memmem::find(rest, part) else { return false };
            rest = &rest[at + part.len()..];
        }
        rest.ends_with(last)
    }
}

impl fmt::Display for Wildcard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_any_text_and_the_rest_is_exact() {
        let matches =
            |wanted: &str, text: &str| wanted.parse::<Wildcard>().unwrap().matches(text.as_bytes());
        for (wanted, text) in [("*", ""), ("On", "oN"), ("a*", "ab"), ("*b*d", "abcd")] {
            assert!(matches(wanted, text), "{wanted}");
        }
        for (wanted, text) in [("on", "only"), ("a*a", "a"), ("*b*d", "dbc")] {
            assert!(!matches(wanted, text), "{wanted}");
        }
    }
}
