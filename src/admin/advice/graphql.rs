//! A GraphQL endpoint has one route, so its queries are advised on together.

use serde_json::{Value as Json, json};

use super::caching::{against, best_replay, changes};
use super::{Advice, ENOUGH, is_same_place};
use crate::survey::view::{CallKind, Counts, Shape};

/// A query that was repeated less often has not shown that its answer stays.
const ENOUGH_REPEATS: u64 = 3;

impl Advice {
    /// Replaces the shapes of each endpoint's queries by one, which counts the hits of those that
    /// may be shared.
    pub(super) fn join_queries(&mut self) {
        let is_query = |own: &mut Shape| matches!(own.kind, CallKind::Graphql(_));
        let mut rest: Vec<_> = self.shapes.extract_if(.., is_query).collect();
        while let Some(first) = rest.first().cloned() {
            let queries: Vec<_> = rest.extract_if(.., |own| is_same_place(own, &first)).collect();
            self.join(first, &queries);
        }
    }

    fn join(&mut self, first: Shape, queries: &[Shape]) {
        let is_unsteady = |own: &&Shape| {
            let replay = best_replay(&own.counts);
            // A mutation outdates only this sidecar's answers. One that has a name is easily left out.
            changes(replay) > 0 || (replay.rewritten > 0 && name(own).is_some())
        };
        let is_proven = |own: &&Shape| best_replay(&own.counts).hits[3] >= ENOUGH_REPEATS;
        for own in queries.iter().filter(is_unsteady).filter(|own| own.counts.calls >= ENOUGH) {
            let which = name(own).map_or("the queries without a name".to_owned(), |name| {
                format!("the query {name}")
            });
            let what = format!("{which} at {} of {}", own.pattern, own.service);
            self.suggestions.push(against(&what, self, own));
        }
        let steady = || queries.iter().filter(|own| !is_unsteady(own));
        // Only leaving `operations` out shares a query that has no name.
        let takes_all = steady().count() == queries.len()
            && (steady().any(|own| is_proven(&own) && name(own).is_none())
                || !steady().any(|own| is_proven(&own)));
        let is_chosen = |own: &Shape| {
            takes_all || (!is_unsteady(&own) && is_proven(&own) && name(own).is_some())
        };

        let mut counts = Counts::default();
        for own in queries {
            let Counts { calls, answered, unshareable, .. } = own.counts;
            // What splits a key is worth naming, though it leaves a query without hits.
            let (split, split_by) = (own.counts.split, own.counts.split_by.clone());
            let left_out = Counts {
                calls,
                answered,
                unshareable,
                split,
                split_by,
                split_rightly: own.counts.split_rightly,
                ..Counts::default()
            };
            counts += if is_chosen(own) { &own.counts } else { &left_out };
        }
        if !takes_all {
            let mut names: Vec<_> =
                queries.iter().filter(|own| is_chosen(own)).filter_map(name).cloned().collect();
            names.sort();
            self.operations.insert(self.shapes.len(), names);
        }
        let is_guessed = queries.iter().any(|own| own.is_guessed);
        self.shapes.push(Shape { kind: CallKind::Graphql(None), counts, is_guessed, ..first });
    }

    /// The route's `graphql`, for one that shares answers.
    pub(super) fn graphql_key(&self, at: usize) -> Json {
        let mut key = json!({});
        if let Some(names) = self.operations.get(&at) {
            key["operations"] = json!(names);
        }
        if self.shapes[at].counts.no_store > 0 {
            key["ignore_no_store"] = true.into();
        }
        key
    }
}

fn name(shape: &Shape) -> Option<&String> {
    match &shape.kind {
        CallKind::Graphql(name) => name.as_ref(),
        CallKind::Http | CallKind::Grpc => None,
    }
}
