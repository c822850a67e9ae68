//! A bulk call must say all that the lookups which it replaces would have said.

use std::time::Duration;

use http::Method;

use super::{Checked, KeyPath, broken};
use crate::config::{
    Batch, BatchId, BatchProtobuf, BulkResponse, IDS, IDS_VALUE, ITEM_VALUE, Route,
};
use crate::route::Pattern;

const MAX_SIZE: u32 = 1000;
const MAX_FIELD_NUMBER: u32 = (1 << 29) - 1;
const MAX_WAIT: Duration = Duration::from_secs(10);

pub fn check(route_keys: &KeyPath, route: &Route, batch: &Batch) -> Checked {
    let here = keys![route_keys; "batch"];
    let [pattern] = &route.patterns[..] else {
        let cause = "one bulk call cannot stand for several kinds of lookup";
        return broken(keys![route_keys; "match"], cause, "give each pattern a route of its own");
    };
    if let Some(numbers) = batch.protobuf {
        grpc(&here, route, batch, numbers)?;
    } else {
        let Some(id) = batch.id_parameter(route) else {
            let hint =
                "give `match` one `{name}`, or say which of several with `id: { from: name }`";
            return broken(here, "it is not clear which part of the path is the id", hint);
        };
        parameters(&here, pattern, id, batch)?;
        templates(&here, batch)?;
    }
    if !(2..=MAX_SIZE).contains(&batch.max_size.get()) {
        return broken(
            keys![here; "max_size"],
            "`max_size` is out of range",
            format!("give 2 to {MAX_SIZE}"),
        );
    }
    if batch.window.0.is_zero() || !(batch.window.0..=MAX_WAIT).contains(&batch.max_wait()) {
        let key = if batch.max_wait.is_some() { "max_wait" } else { "window" };
        let hint =
            "`window` is above zero, and `max_wait` (by default ten windows) from `window` to 10s";
        return broken(keys![here; key], format!("`{key}` is out of range"), hint);
    }
    Ok(())
}

fn parameters(here: &KeyPath, pattern: &Pattern, id: &str, batch: &Batch) -> Checked {
    if pattern.is_open_ended() || !pattern.parameters().any(|name| name == id) {
        let cause = format!("`{pattern}` does not name one item by `{{{id}}}`");
        return broken(here.clone(), cause, "write `match` like `GET /users/{id}`, with no `**`");
    }
    let body = batch.body.as_ref().map(ToString::to_string).unwrap_or_default();
    let mut unfilled = batch.request.target.replace(IDS, "");
    for placeholder in
        pattern.parameters().filter(|name| *name != id).map(|name| format!("{{{name}}}"))
    {
        if placeholder == IDS || !(unfilled.contains(&placeholder) || body.contains(&placeholder)) {
            let cause = format!("the bulk call leaves out `{placeholder}`, which the lookups give");
            return broken(keys![here; "request"], cause, "put it in `request` or `body`");
        }
        unfilled = unfilled.replace(&placeholder, "");
    }
    if unfilled.contains(['{', '}']) {
        let cause = format!("`request` has a `{{name}}` that `{pattern}` cannot fill");
        return broken(keys![here; "request"], cause, "the ids go in `{ids}`");
    }
    Ok(())
}

fn templates(here: &KeyPath, batch: &Batch) -> Checked {
    let body = batch.body.as_ref().map(ToString::to_string).unwrap_or_default();
    if batch.body.is_some() && batch.request.method.is_safe() {
        return broken(keys![here; "body"], "a GET has no body", "write `request: POST ...`");
    }
    let places = batch.request.target.matches(IDS).count() + body.matches(IDS_VALUE).count();
    if places != 1 || body.matches(IDS).count() != body.matches(IDS_VALUE).count() {
        let hint = "put `{ids}` in `request`, or \"{ids}\", in quotes, as a whole value in `body`";
        return broken(keys![here; "request"], "the ids need exactly one place", hint);
    }
    let separator = batch.id.separator.as_str();
    if separator.is_empty()
        || separator.contains('#')
        || format!("/?{separator}").parse::<http::Uri>().is_err()
    {
        let hint = "write it as it goes in a URL, like `,`, `%20` or `&id=`";
        return broken(keys![here; "id", "separator"], "this cannot separate ids in a URL", hint);
    }
    if batch
        .response
        .wrap
        .as_ref()
        .is_some_and(|wrap| wrap.to_string().matches(ITEM_VALUE).count() != 1)
    {
        let hint = "write it like `wrap: { data: \"{item}\" }`, with the quotes";
        return broken(keys![here; "response", "wrap"], "the item needs exactly one place", hint);
    }
    Ok(())
}

fn grpc(here: &KeyPath, route: &Route, batch: &Batch, numbers: BatchProtobuf) -> Checked {
    let is_one_method = |own: &Pattern| !own.is_open_ended() && own.parameters().next().is_none();
    if !(route.read_only && route.shares_posts() && route.patterns.iter().all(is_one_method)) {
        let hint = "write `match` like `POST /shop.Catalog/GetProduct`, with `read_only: true`";
        return broken(
            keys![here; "protobuf"],
            "the route is not one gRPC method that reads",
            hint,
        );
    }
    if batch.request.method != Method::POST || batch.request.target.contains(['{', '?']) {
        let hint = "write it like `POST /shop.Catalog/BatchGetProducts`";
        return broken(keys![here; "request"], "this is not a gRPC method", hint);
    }
    let for_json = [
        ("body", batch.body.is_some()),
        ("id", batch.id != BatchId::default()),
        ("response", batch.response != BulkResponse::default()),
    ];
    if let Some((key, _)) = for_json.into_iter().find(|(_, is_set)| *is_set) {
        return broken(
            keys![here; key],
            format!("`{key}` would do nothing with `protobuf`"),
            "remove it",
        );
    }
    let BatchProtobuf { id, ids, items, item_id, wrap } = numbers;
    let all = [
        ("id", id),
        ("ids", ids),
        ("items", items),
        ("item_id", item_id),
        ("wrap", wrap.unwrap_or(1)),
    ];
    match all.into_iter().find(|(_, number)| !(1..=MAX_FIELD_NUMBER).contains(number)) {
        Some((key, _)) => broken(
            keys![here; "protobuf", key],
            "this is not a field number",
            format!("give 1 to {MAX_FIELD_NUMBER}, as in the `.proto` file"),
        ),
        None => Ok(()),
    }
}
