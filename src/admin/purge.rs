//! Reads what `POST /purge` is asked to purge.

use crate::cache::{Selection, Targets};
use crate::config::Config;
use crate::http::{Problem, ProxyError};

const USAGE: &str = "give `url`, `prefix`, `service`, `tag` or `all`";

/// Every part that is given narrows the selection.
pub fn selection(query: &str, config: &Config) -> Result<Selection, Problem> {
    read(query, config).map_err(|detail| Problem::new(ProxyError::BadRequest, detail))
}

fn read(query: &str, config: &Config) -> Result<Selection, String> {
    let mut selection = Selection::default();
    let mut seen = Vec::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let (host, target) = split_url(&value);
        let slot = match &*key {
            "url" | "prefix" | "service" => "place",
            "tag" => "tag",
            "all" => "all",
            _ => return Err(format!("unknown parameter; {USAGE}")),
        };
        if seen.contains(&slot) {
            return Err("give one `url`, `prefix` or `service`, and one `tag`, at most".to_owned());
        }
        seen.push(slot);
        match &*key {
            "url" => selection.targets = Targets::Exactly(target.to_owned()),
            "prefix" => selection.targets = Targets::StartingWith(target.to_owned()),
            "tag" if value.is_empty() => return Err("`tag` is empty".to_owned()),
            "tag" => selection.tag = Some(value.to_string()),
            _ => {}
        }
        if slot == "place" {
            selection.service = Some(service_of(host, config)?);
        }
    }
    if seen.is_empty() { Err(USAGE.to_owned()) } else { Ok(selection) }
}

/// The host without its port, and the path and query. The scheme may be left out.
fn split_url(url: &str) -> (&str, &str) {
    let rest = url.strip_prefix("http://").unwrap_or(url);
    let (authority, target) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
    let has_port = |(_, port): &(&str, &str)| port.parse::<u16>().is_ok();
    (authority.rsplit_once(':').filter(has_port).map_or(authority, |(host, _)| host), target)
}

fn service_of(host: &str, config: &Config) -> Result<String, String> {
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    let mut services = config.services.iter();
    let found = services.find(|(name, service)| service.host_names(name).any(|own| own == host));
    let own = config.name.as_ref().filter(|name| name.eq_ignore_ascii_case(&host));
    found.map(|(name, _)| name).or(own).cloned().ok_or_else(|| {
        let known: Vec<_> = config.services.keys().chain(&config.name).take(20).map(String::as_str).collect();
        format!("that is no service of this sidecar; write it like `http://SERVICE/path`, with one of: {}", known.join(", "))
    })
}
