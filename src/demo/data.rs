//! What the demo's services know, and so what a right answer is.

pub const CUSTOMERS: usize = 10;
/// In the mixed traffic.
pub const MANY_CUSTOMERS: usize = 10_000;
pub const USERS: usize = 40;
pub const TEAM: std::ops::Range<usize> = 1000..1050;
/// The services that each look up the customer again.
pub const MIDDLE: [&str; 3] = ["deals", "contacts", "activities"];

pub fn user(id: &str) -> String {
    serde_json::json!({ "id": id, "name": format!("User {id}"), "locale": "en" }).to_string()
}

/// Each write raises its version by one.
pub fn customer(id: &str, version: u64) -> String {
    let features = ["deals", "contacts", "activities", "reports", "automation"];
    serde_json::json!({ "id": id, "version": version, "name": format!("Customer {id}"), "plan": "pro", "features": features })
        .to_string()
}

pub fn section(service: &str, customer: &str) -> String {
    format!(r#"{{"service":"{service}","customer":{customer}}}"#)
}

pub fn dashboard(user: &str, customer: &str, sections: &[String]) -> String {
    format!(r#"{{"user":{user},"customer":{customer},"sections":{}}}"#, list(sections))
}

pub fn list(items: &[String]) -> String {
    format!("[{}]", items.join(","))
}

pub fn right_dashboard(customer_id: &str, user_id: &str) -> String {
    dashboard_of_versions(customer_id, user_id, [0; 4])
}

/// A dashboard shows its customer four times, and a write may come between the lookups.
pub fn dashboard_of_versions(customer_id: &str, user_id: &str, versions: [u64; 4]) -> String {
    let [own, rest @ ..] = versions.map(|version| customer(customer_id, version));
    let sections: Vec<_> =
        MIDDLE.iter().zip(&rest).map(|(service, own)| section(service, own)).collect();
    dashboard(&user(user_id), &own, &sections)
}
