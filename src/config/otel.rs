//! Fills in `telemetry` from OpenTelemetry's standard variables, and from Kubernetes.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::percent_decode_str;

use super::error::Fault;
use super::{Config, HumanDuration, Otlp, OtlpProtocol, Ratio, Url};

const NAMESPACE_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// Variables are often set for a whole cluster, so a bad one is only warned of.
#[derive(Default)]
struct Filler {
    ignored: Vec<String>,
}

pub fn fill(config: &mut Config) {
    let telemetry = &mut config.telemetry;
    if is_set_to(variable("OTEL_SDK_DISABLED"), "true")
        || is_set_to(variable("OTEL_TRACES_EXPORTER"), "none")
    {
        telemetry.otlp = None;
        return;
    }
    let mut filler = Filler::default();
    if telemetry.otlp.as_ref().is_none_or(|otlp| otlp.endpoint.is_none()) {
        filler.endpoint(&mut telemetry.otlp);
    }
    if let Some(otlp) = &mut telemetry.otlp {
        filler.exporter(otlp);
        filler.fill(&mut telemetry.sample, variable("OTEL_TRACES_SAMPLER"), sampler);
        filler.resource(&mut telemetry.resource, config.name.as_deref());
    }
    telemetry.ignored_variables = filler.ignored;
}

impl Filler {
    fn endpoint(&mut self, otlp: &mut Option<Otlp>) {
        let scheme =
            if is_set_to(exporter_variable("INSECURE"), "true") { "http" } else { "https" };
        let read = |text: &str| {
            if text.contains("://") { text.parse() } else { format!("{scheme}://{text}").parse() }
        };
        let mut endpoint: Option<Url> = None;
        self.fill(&mut endpoint, exporter_variable("ENDPOINT"), read);
        let Some(endpoint) = endpoint else { return };
        let otlp = otlp.get_or_insert_default();
        if endpoint.uri.port_u16() != Some(4317) && exporter_variable("PROTOCOL").is_none() {
            otlp.protocol.get_or_insert(OtlpProtocol::Http);
        }
        otlp.is_whole_url = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_some();
        otlp.endpoint = Some(endpoint);
    }

    fn exporter(&mut self, otlp: &mut Otlp) {
        self.fill(&mut otlp.protocol, exporter_variable("PROTOCOL"), |name| {
            match &*name.to_lowercase() {
                "grpc" => Ok(OtlpProtocol::Grpc),
                // A collector takes both encodings at the same URL.
                "http/protobuf" | "http/json" => Ok(OtlpProtocol::Http),
                _ => Err(Fault::new("unknown protocol", "give `grpc` or `http/protobuf`")),
            }
        });
        let mut headers = None;
        self.fill(&mut headers, exporter_variable("HEADERS"), pairs);
        for (name, value) in headers.unwrap_or_default() {
            otlp.headers.entry(name).or_insert(value);
        }
        if otlp.endpoint.as_ref().is_some_and(Url::is_https) {
            self.fill(&mut otlp.ca, exporter_variable("CERTIFICATE"), absolute);
            self.fill(&mut otlp.cert, exporter_variable("CLIENT_CERTIFICATE"), absolute);
            self.fill(&mut otlp.key, exporter_variable("CLIENT_KEY"), absolute);
        }
        self.fill(&mut otlp.timeout, exporter_variable("TIMEOUT"), millis);
        self.fill(&mut otlp.delay, variable("OTEL_BSP_SCHEDULE_DELAY"), millis);
        self.fill(&mut otlp.max_queue, variable("OTEL_BSP_MAX_QUEUE_SIZE"), count);
        self.fill(&mut otlp.max_batch, variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"), count);
    }

    fn resource(&mut self, resource: &mut BTreeMap<String, String>, name: Option<&str>) {
        let text = |name| variable(name).map(|(_, value)| value);
        let in_pod = |find: &dyn Fn() -> Option<String>| {
            text("KUBERNETES_SERVICE_HOST").and_then(|_| find())
        };
        let namespace =
            || std::fs::read_to_string(NAMESPACE_FILE).ok().map(|own| own.trim().to_owned());
        let mut stated = None;
        self.fill(&mut stated, variable("OTEL_RESOURCE_ATTRIBUTES"), pairs::<String, String>);
        let found = [
            ("service.name", Some(name.unwrap_or("nearside").to_owned())),
            ("k8s.pod.name", text("POD_NAME").or_else(|| in_pod(&|| text("HOSTNAME")))),
            ("k8s.namespace.name", text("POD_NAMESPACE").or_else(|| in_pod(&namespace))),
            ("k8s.pod.uid", text("POD_UID")),
            ("k8s.node.name", text("NODE_NAME")),
        ];
        let found = found.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        let named = text("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name));
        for (key, value) in named.into_iter().chain(stated.unwrap_or_default()).chain(found) {
            resource.entry(key).or_insert(value);
        }
    }

    fn fill<T>(
        &mut self,
        setting: &mut Option<T>,
        variable: Option<(String, String)>,
        read: impl FnOnce(&str) -> Result<T, Fault>,
    ) {
        if let (None, Some((name, value))) = (&setting, variable) {
            let ignore = |fault: Fault| {
                format!("{name} is ignored: {} ({})", fault.cause, fault.hint.unwrap_or_default())
            };
            *setting = read(&value).map_err(|fault| self.ignored.push(ignore(fault))).ok();
        }
    }
}

fn is_set_to(variable: Option<(String, String)>, wanted: &str) -> bool {
    variable.is_some_and(|(_, value)| value.eq_ignore_ascii_case(wanted))
}

/// Its name and its value. An empty one is not set.
fn variable(name: &str) -> Option<(String, String)> {
    let value = std::env::var(name).ok()?.trim().to_owned();
    (!value.is_empty()).then(|| (name.to_owned(), value))
}

fn exporter_variable(part: &str) -> Option<(String, String)> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{part}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{part}")))
}

/// Every sampler follows a parent that it believes, so the two families are the same here.
fn sampler(name: &str) -> Result<Ratio, Fault> {
    match name.to_lowercase().trim_start_matches("parentbased_") {
        "always_on" => "1".parse(),
        "always_off" => "0".parse(),
        "traceidratio" => {
            variable("OTEL_TRACES_SAMPLER_ARG").map_or("1".into(), |(_, own)| own).parse()
        }
        _ => {
            Err(Fault::new("this sampler is not supported", "set `telemetry.sample` in its place"))
        }
    }
}

/// The text stays out of the error, since a header may be a secret.
fn pairs<K: FromStr, V: FromStr>(text: &str) -> Result<Vec<(K, V)>, Fault> {
    let pair = |text: &str| {
        let (key, value) = text.split_once('=')?;
        Some((
            key.trim().parse().ok()?,
            percent_decode_str(value.trim()).decode_utf8().ok()?.parse().ok()?,
        ))
    };
    let pairs: Option<_> = text.split(',').filter(|one| !one.trim().is_empty()).map(pair).collect();
    pairs.ok_or_else(|| Fault::new("it is not a list of pairs", "write it like `a=1,b=2`"))
}

/// A path in a variable is relative to the working directory, and not to the config.
fn absolute(path: &str) -> Result<super::File, Fault> {
    std::path::absolute(path).map_or(path.into(), |path| path.display().to_string()).parse()
}

fn count(text: &str) -> Result<NonZeroU32, Fault> {
    text.parse().map_err(|_| Fault::new("it is not a whole number from 1", "leave out any unit"))
}

fn millis(text: &str) -> Result<HumanDuration, Fault> {
    count(text).map(|count| HumanDuration(Duration::from_millis(count.get().into())))
}
