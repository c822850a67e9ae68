//! Numbers and names as people read them.

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Never rounds something to nothing.
pub fn share(part: u64, whole: u64) -> String {
    match part.saturating_mul(10_000) / whole.max(1) {
        0 if part == 0 => "0%".to_owned(),
        0 => "under 0.01%".to_owned(),
        small @ ..100 => format!("0.{small:02}%"),
        large => format!("{}.{}%", large / 100, large % 100 / 10),
    }
}

pub fn quoted(names: impl IntoIterator<Item = impl std::fmt::Display>, between: &str) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(between)
}

pub fn times(number: u64) -> String {
    if number == 1 { "once".to_owned() } else { format!("{} times", count(number)) }
}
