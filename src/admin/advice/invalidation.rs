//! A write below a cached path, such as `POST /cart/{id}/items`, most likely changes its answer.

use serde_json::Value as Json;

use super::confirmed::Effect;
use super::words::quoted;
use super::{Advice, ConfigChange, RouteChange, Suggestion};
use crate::survey::view::Shape;

impl Advice {
    pub(super) fn writes_below<'a>(&'a self, read: &'a Shape) -> impl Iterator<Item = &'a Shape> {
        self.shapes.iter().filter(|own| self.is_write_below(own, read))
    }

    pub(super) fn is_write_below(&self, write: &Shape, read: &Shape) -> bool {
        let rest = write.path().strip_prefix(read.path());
        write.service == read.service
            && rest.is_some_and(|rest| rest.starts_with('/'))
            && matches!(self.effect(write), Effect::Write | Effect::Unknown)
    }
}

/// For the caches that the advice has suggested so far.
pub fn suggest(advice: &Advice) -> Vec<Suggestion> {
    let is_cache = |change: &&RouteChange| change.keys.iter().any(|(key, _)| *key == "cache");
    let cached: Vec<_> =
        advice.route_changes().filter(is_cache).map(|own| &advice.shapes[own.shape]).collect();
    let of_write = |(at, write): (usize, &Shape)| {
        let above: Vec<_> = cached
            .iter()
            .filter(|read| {
                advice.is_write_below(write, read) && !advice.may_use_until_changed(&read.service)
            })
            .map(|read| read.path())
            .collect();
        let listed = advice.route(write)["invalidates"].as_array().into_iter().flatten();
        let others = listed.filter_map(Json::as_str).filter(|own| !above.contains(own));
        let all = others.chain(above.iter().copied()).collect();
        (!above.is_empty()).then(|| Suggestion {
            saves: 0,
            title: format!("Give {} of {} `invalidates`", write.pattern, write.service),
            evidence: vec![format!(
                "It writes below {}, so it may change that answer.",
                quoted(&above, " and ")
            )],
            change: ConfigChange::Route(RouteChange {
                shape: at,
                keys: vec![("invalidates", all)],
                ..RouteChange::default()
            }),
        })
    };
    advice.shapes.iter().enumerate().filter_map(of_write).collect()
}
