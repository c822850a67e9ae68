//! What the user vouches for, since no traffic can prove it.

use super::{Advice, Descriptors, is_same_place};
use crate::route::Wildcard;
use crate::survey::view::{CallKind, Shape};

#[derive(Default)]
pub struct Confirmed {
    /// Patterns of the paths whose POSTs only read.
    pub read_only: Vec<String>,
    pub descriptors: Descriptors,
    /// That GraphQL servers say `no-store` only by default.
    pub ignores_no_store: bool,
    /// Patterns of the services whose data changes only through the mesh.
    pub until_changed: Vec<String>,
}

/// What a shape's calls do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// By their method or their document.
    Read,
    /// POSTs that the user or the config says only read.
    ConfirmedRead,
    /// Other POSTs.
    Unknown,
    Write,
}

impl Confirmed {
    pub(super) fn only_reads(&self, path: &str) -> bool {
        self.descriptors.only_reads(path) || self.read_only.iter().any(|one| matches(one, path))
    }
}

impl Advice {
    pub(super) fn effect(&self, shape: &Shape) -> Effect {
        let (method, path) = shape.pattern.split_once(' ').unwrap_or_default();
        let is_query = |own: &Shape| matches!(own.kind, CallKind::Graphql(_));
        // What else goes to a GraphQL endpoint is a mutation, whatever pattern it matches.
        let is_mutation = || {
            self.route(shape)["graphql"].is_object()
                || self.shapes.iter().any(|own| is_query(own) && is_same_place(own, shape))
        };
        match method {
            _ if is_query(shape) => Effect::Read,
            "GET" | "HEAD" | "QUERY" => Effect::Read,
            "POST" if is_mutation() => Effect::Write,
            "POST" if self.route(shape)["read_only"] == true || self.confirmed.only_reads(path) => {
                Effect::ConfirmedRead
            }
            "POST" => Effect::Unknown,
            _ => Effect::Write,
        }
    }
}

/// Case counts, and what follows the pattern's last `/` must fit the path's last segment. So
/// `*/List*` takes neither `/listings` nor `/Lists/Delete`.
pub fn matches(pattern: &str, path: &str) -> bool {
    let fits = |pattern: &str, text: &str| {
        Wildcard::matches_in_case(
            pattern.trim_start_matches('/'),
            text.trim_start_matches('/').as_bytes(),
        )
    };
    let pattern = pattern.strip_prefix("POST ").unwrap_or(pattern);
    let (parents, last) = path.rsplit_once('/').unwrap_or_default();
    let (of_parents, of_last) = pattern.rsplit_once('/').unwrap_or(("*", pattern));
    fits(of_parents, parents) && fits(of_last, last)
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_pattern_names_the_last_segment_in_its_own_case() {
        for pattern in
            ["*/Get*", "Get*", "/shop.Cart/*", "shop.Cart/GetCart", "POST /shop.*/Get*", "*"]
        {
            assert!(matches(pattern, "/shop.Cart/GetCart"), "{pattern}");
        }
        assert!(matches("/search", "/search") && matches("*/_search", "/v1/{id}/_search"));
        for (pattern, path) in
            [("*/List*", "/listings"), ("*/List*", "/Lists/Delete"), ("/search", "/saved/search")]
        {
            assert!(!matches(pattern, path), "{path}");
        }
    }
}
