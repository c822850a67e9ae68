//! The webhooks: one adds the sidecar to pods, and one refuses invalid policies.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value as Json, json};

use super::ControlSettings;
use super::serve::{no_such_page, read_json};
use crate::config::Policy;
use crate::http::{Outcome, Request, page};
use crate::kube::inject::Injected;
use crate::telemetry::{Counter, METRICS};

/// Twice the API server's limit on an object, since an update brings the old one too.
const MAX_REVIEW_BYTES: usize = 7 << 20;

static COUNTS: LazyLock<HashMap<&str, Arc<Counter>>> = LazyLock::new(|| {
    let count = |result| (result, METRICS.control_admissions.series(&[("result", result)]));
    ["injected", "skipped", "accepted", "refused"].map(count).into()
});

pub async fn answer(settings: &ControlSettings, mut request: Request) -> Outcome {
    let judge = match request.uri().path() {
        "/inject" => inject,
        "/validate" => validate,
        _ => return Err(no_such_page()),
    };
    let review: Json = read_json(&mut request, MAX_REVIEW_BYTES).await?;
    let (result, mut response) = judge(settings, &review["request"]).unwrap_or_else(|message| {
        ("refused", json!({ "status": { "code": 400, "message": message } }))
    });
    COUNTS.get(result).map(|count| count.inc());
    response["allowed"] = (result != "refused").into();
    response["uid"] = review["request"]["uid"].clone();
    Ok(page::json(
        &json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }),
    ))
}

type Judgement = Result<(&'static str, Json), String>;

fn inject(settings: &ControlSettings, request: &Json) -> Judgement {
    let mut pod = request["object"].clone();
    Ok(match settings.sidecar.inject(&mut pod).map_err(|fault| fault.in_one_line())? {
        Injected::Yes => {
            let patch = BASE64_STANDARD
                .encode(json!(json_patch::diff(&request["object"], &pod)).to_string());
            ("injected", json!({ "patchType": "JSONPatch", "patch": patch }))
        }
        Injected::OptedOut => ("skipped", json!({})),
        Injected::Skipped(why) => {
            // A controller's pod has no user to show a warning to.
            let name = [&pod["metadata"]["name"], &pod["metadata"]["generateName"]]
                .into_iter()
                .find_map(Json::as_str);
            tracing::warn!(
                namespace = request["namespace"].as_str(),
                name,
                "a pod gets no sidecar: {why}"
            );
            (
                "skipped",
                json!({ "warnings": [format!("this pod gets no nearside sidecar: {why}")] }),
            )
        }
    })
}

fn validate(settings: &ControlSettings, request: &Json) -> Judgement {
    let spec = &request["object"]["spec"];
    // A policy that has become invalid must still let its labels and finalizers be changed.
    if request["oldObject"].is_null() || *spec != request["oldObject"]["spec"] {
        Policy::checked(spec, &settings.mesh_wide).map_err(|violation| violation.to_string())?;
    }
    Ok(("accepted", json!({})))
}
