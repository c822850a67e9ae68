use std::fmt::Write;

use bytes::Bytes;
use clap::Args;
use http::Method;
use serde_json::json;

use super::sidecars::{OutputFlags, SidecarFlags, end_with};
use super::{CliError, Done, print};
use crate::admin::{CallExplanation, Explanation, ImaginedCall, plain};
use crate::console::{AskError, Fleet, FleetGap};
use crate::http::Reason;
use crate::net;

/// How many replicas are tried for one that answers.
const MAX_TRIED: usize = 5;

/// Show the policies that apply to a pod, or what it would do with a call, without sending that
#[derive(Args)]
#[command(
    override_usage = "nearside explain [OPTIONS] [TARGET] [METHOD URL]",
    after_help = "Examples:
  nearside explain deploy/web -n shop
  nearside explain deploy/web GET http://customers/customers/7 -H 'x-customer-id: acme'
  nearside explain deploy/orders DELETE /orders/7 --port 8080 --from spiffe://cluster.local/ns/shop/sa/web
  nearside explain --admin 127.0.0.1:6472 GET http://customers/"
)]
pub struct ExplainCommand {
    /// A pod or a workload, and then a call by its app. With only a path, it is a request to the app
    #[arg(value_name = "TARGET] [METHOD URL", num_args = 0..=3)]
    words: Vec<String>,
    /// A header of the call, as `name: value`. Repeat it for more
    #[arg(short = 'H', long)]
    header: Vec<String>,
    /// The call's body, or @FILE
    #[arg(short, long, value_name = "TEXT")]
    data: Option<String>,
    /// For a request to the app: its caller's SPIFFE ID or address [default: a stranger in plain text]
    #[arg(long, value_name = "PEER")]
    from: Option<String>,
    /// For a request to the app: the app's port
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    sidecars: SidecarFlags,
}

impl ExplainCommand {
    pub fn execute(mut self) -> Done {
        let target = (self.words.len() % 2 == 1).then(|| self.words.remove(0));
        let (method, path, body) = match self.call()? {
            Some(call) => (Method::POST, "/explain", Bytes::from(serde_json::to_vec(&call)?)),
            None => (Method::GET, "/policies", Bytes::new()),
        };
        let scope = self.sidecars.or_local(target)?;
        net::runtime()?.block_on(async {
            let (fleet, mut gaps) = (Fleet::find(scope).await?, Vec::new());
            for member in fleet.members.iter().take(MAX_TRIED) {
                match member.ask_in_time::<Explanation>(method.clone(), path, body.clone()).await {
                    Ok(own) if self.output.is_json() => {
                        print(json!({ "sidecar": member.name, "gaps": gaps, "explanation": own }))?
                    }
                    Ok(own) => print(worded(&member.name, fleet.members.len(), &own)?)?,
                    Err(AskError::Refused(detail)) => return Err(detail.into()),
                    Err(error) => {
                        gaps.push(FleetGap {
                            sidecar: member.name.clone(),
                            reason: error.to_string(),
                        });
                        continue;
                    }
                };
                return end_with(&gaps);
            }
            Err(gaps.first().map(ToString::to_string).unwrap_or_default().into())
        })
    }

    fn call(&self) -> Result<Option<ImaginedCall>, CliError> {
        let [method, url] = &self.words[..] else {
            let has_parts = !self.header.is_empty()
                || self.data.is_some()
                || self.from.is_some()
                || self.port.is_some();
            return if has_parts {
                Err("give the call's METHOD and URL too".into())
            } else {
                Ok(None)
            };
        };
        if !method.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return Err("give a METHOD before the URL, such as GET".into());
        }
        let is_inbound = url.starts_with('/');
        if !is_inbound && (self.from.is_some() || self.port.is_some()) {
            return Err(
                "`--from` and `--port` are for a request to the app, which has only a path".into(),
            );
        }
        let header = |line: &String| {
            let (name, value) = line.split_once(':').ok_or("write a header as `name: value`")?;
            Ok::<_, &str>((name.trim().to_owned(), value.trim().to_owned()))
        };
        let data = self.data.as_deref().unwrap_or_default();
        let from_file =
            |path| std::fs::read(path).map_err(|error| format!("cannot read {path}: {error}"));
        Ok(Some(ImaginedCall {
            method: method.to_ascii_uppercase(),
            url: if is_inbound || url.contains("://") {
                url.clone()
            } else {
                format!("http://{url}")
            },
            headers: self.header.iter().map(header).collect::<Result<_, _>>()?,
            body: data.strip_prefix('@').map_or(Ok(data.into()), from_file)?,
            from: self.from.clone(),
            port: self.port,
        }))
    }
}

fn worded(sidecar: &str, replicas: usize, own: &Explanation) -> Result<String, std::fmt::Error> {
    let one_of =
        if replicas > 1 { format!(", the first of {replicas} pods") } else { String::new() };
    let name = if own.name.is_empty() { "unnamed".to_owned() } else { format!("`{}`", own.name) };
    let mut text = format!(
        "{sidecar}{one_of}: {name}, in mode {}\n",
        json!(own.mode).as_str().unwrap_or_default()
    );
    if let Some(call) = &own.call {
        write_call(&mut text, call)?;
    } else {
        writeln!(text, "\nIts policies, from the widest to the narrowest:")?;
        for source in &own.policies {
            writeln!(text, "  {}, because {}\n    {}", source.name, source.because, source.keys)?;
        }
        writeln!(
            text,
            "\nFor the services that it calls{}",
            if own.called.is_empty() { ", none so far." } else { ":" }
        )?;
        for (service, keys) in &own.called {
            writeln!(text, "  {service}\n    {keys}")?;
        }
    }
    Ok(text.trim_end().split('\n').map(plain).collect::<Vec<_>>().join("\n"))
}

fn write_call(text: &mut String, call: &CallExplanation) -> std::fmt::Result {
    let route = if call.route.is_empty() { "none matches" } else { &call.route };
    let of = if call.service.is_empty() { String::new() } else { format!(", of {}", call.service) };
    writeln!(text, "\n  {:<9} {route}{of}", "route")?;
    if !call.key.is_empty() {
        writeln!(text, "  {:<9} {}", "key", call.key.join(", "))?;
    }
    for (stage, verdict) in &call.stages {
        writeln!(text, "  {stage:<9} {}", verdict.decision)?;
    }
    writeln!(text, "\nAnswer: {}", call.answer)?;
    call.not_saved.iter().try_for_each(|reason| {
        writeln!(
            text,
            "Not saved: {reason}: {}",
            Reason::meaning_of(reason.split(' ').next().unwrap_or_default())
        )
    })
}
