//! Durations, sizes and rates, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::error::Fault;
use super::scalar::{not_a, written_as_text};

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 86_400 * SECOND;
/// Keeps every sum of a time and a span far from overflow.
const LONGEST: u64 = 365 * DAY;

/// Largest first; the first spelling is the one that is printed.
const TIME_UNITS: [(&[&str], u64); 6] = [
    (&["d", "day", "days"], DAY),
    (&["h", "hr", "hour", "hours"], 3600 * SECOND),
    (&["m", "min", "mins", "minute", "minutes"], 60 * SECOND),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["ms", "msec", "millis"], 1_000_000),
    (&["us", "µs"], 1000),
];

const SIZE_UNITS: [(&[&str], u64); 7] = [
    (&["GiB", "Gi"], 1 << 30),
    (&["GB", "G"], 1_000_000_000),
    (&["MiB", "Mi"], 1 << 20),
    (&["MB", "M"], 1_000_000),
    (&["KiB", "Ki"], 1 << 10),
    (&["kB", "k"], 1000),
    (&["B", "", "bytes"], 1),
];

/// A length of time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HumanDuration(pub Duration);

written_as_text!(HumanDuration, { "type": "string", "examples": ["250ms", "5s", "1m30s"] });

impl FromStr for HumanDuration {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        if text == "0" {
            return Ok(Self(Duration::ZERO));
        }
        if text.parse::<f64>().is_ok_and(|number| number > 0.0 && number.is_finite()) {
            let hint = format!("write `{text}s` or `{text}ms`");
            return Err(Fault::new(format!("`{text}` has no unit"), hint));
        }
        match nanoseconds(text) {
            Some(nanos @ 0..=LONGEST) => Ok(Self(Duration::from_nanos(nanos))),
            Some(_) => Err(Fault::new(format!("`{text}` is too long"), "the most is `365d`")),
            None => Err(not_a("a duration", text, "write it like `250ms`, `5s` or `1m30s`")),
        }
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match u64::try_from(self.0.as_nanos()) {
            Ok(0) | Err(_) => write!(f, "{}s", self.0.as_secs()),
            Ok(nanos) => write_in_largest_unit(f, nanos, &TIME_UNITS),
        }
    }
}

fn nanoseconds(text: &str) -> Option<u64> {
    let (number, rest) = split_number(text);
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    // No finer than can be printed.
    let nanos = scaled(number, factor(unit, &TIME_UNITS)?)? / 1000 * 1000;
    match rest.trim_start() {
        "" => Some(nanos),
        // One term a unit is enough, and it bounds the recursion.
        more if more.len() < 40 => Some(nanos.saturating_add(nanoseconds(more)?)),
        _ => None,
    }
}

/// How long to wait, or `none` to wait for ever.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

written_as_text!(Timeout, { "type": "string", "examples": ["2s", "none"] });

impl FromStr for Timeout {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        if text == "none" {
            return Ok(Self(None));
        }
        match text.parse()? {
            HumanDuration(Duration::ZERO) => {
                Err(Fault::new("a timeout of zero fails every call", "write `none` for no timeout"))
            }
            HumanDuration(duration) => Ok(Self(Some(duration))),
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(duration) => HumanDuration(duration).fmt(f),
            None => f.write_str("none"),
        }
    }
}

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

written_as_text!(Size, { "type": ["string", "integer"], "examples": ["512KiB", "32Mi"] });

impl Size {
    pub fn bytes(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

impl FromStr for Size {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let (number, unit) = split_number(text);
        if unit == "m" {
            return Err(Fault::new(
                format!(
                    "`{text}` is ambiguous: `m` is mebibytes in nginx, thousandths in Kubernetes"
                ),
                format!("write `{number}MiB`"),
            ));
        }
        factor(unit, &SIZE_UNITS)
            .and_then(|factor| scaled(number, factor))
            .map(Self)
            .ok_or_else(|| not_a("a size", text, "write it like `512KiB` or `32MiB`"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_in_largest_unit(f, self.0, &SIZE_UNITS)
    }
}

/// So many in a period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub period: Duration,
}

written_as_text!(Rate, { "type": "string", "examples": ["20/s", "600/min", "5/10s"] });

impl FromStr for Rate {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let bad = |hint| not_a("a rate", text, hint);
        let (count, period) =
            text.split_once('/').ok_or_else(|| bad("say per what: `20/s` or `600/min`"))?;
        let count = count.trim().trim_end_matches('r').replace('_', "");
        let count = count.parse().ok().filter(|&count| count > 0).ok_or_else(|| {
            bad("the count is a whole number from 1, with no separator: `1000/s`, `30/min`")
        })?;
        let period = factor(period.trim(), &TIME_UNITS)
            .or_else(|| nanoseconds(period.trim()))
            .filter(|nanos| (1..=LONGEST).contains(nanos))
            .ok_or_else(|| bad("the period is `s`, `min`, `h`, `d` or a duration such as `10s`"))?;
        Ok(Self { count, period: Duration::from_nanos(period) })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = HumanDuration(self.period).to_string();
        let unit = period.strip_prefix('1').filter(|unit| unit.starts_with(char::is_alphabetic));
        write!(f, "{}/{}", self.count, unit.unwrap_or(&period))
    }
}

/// A share of something, from 0% to 100%.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Percent(pub u8);

written_as_text!(Percent, { "type": ["string", "integer"], "examples": ["10%", "0%"] });

impl FromStr for Percent {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let number = text.strip_suffix('%').or((text == "0").then_some(text));
        let number =
            number.and_then(|number| number.trim().parse().ok()).filter(|&number| number <= 100);
        number
            .map(Self)
            .ok_or_else(|| not_a("a percentage", text, "write it like `10%`, from `0%` to `100%`"))
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

/// A share of something, from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ratio(pub f64);

written_as_text!(Ratio, { "type": ["string", "number"], "examples": [0.01, "1%"] });

impl FromStr for Ratio {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        let ratio = number.trim().parse::<f64>().ok().map(|number| number / whole);
        let ratio = ratio.filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio
            .map(Self)
            .ok_or_else(|| not_a("a share", text, "write it like `0.01` or `1%`, from 0 to 1"))
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

fn factor(unit: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let spelled = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(unit));
    units.iter().find(|(names, _)| spelled(names)).map(|&(_, factor)| factor)
}

/// A decimal number times `factor`, with no rounding on the way.
fn scaled(number: &str, factor: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    u64::try_from(digits.checked_mul(factor.into())? / divisor).ok()
}

fn write_in_largest_unit(
    f: &mut fmt::Formatter<'_>,
    amount: u64,
    units: &[(&[&str], u64)],
) -> fmt::Result {
    match units.iter().find(|(_, factor)| amount.is_multiple_of(*factor)).or(units.last()) {
        Some((names, factor)) => write!(f, "{}{}", amount / factor, names[0]),
        None => write!(f, "{amount}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reprinted<T: FromStr<Err = Fault> + ToString>(text: &str) -> String {
        text.parse::<T>().map_or_else(|fault| fault.cause, |value| value.to_string())
    }

    #[test]
    fn durations_are_read_as_people_write_them() {
        for (written, meant) in [
            ("250ms", "250ms"),
            ("1.5s", "1500ms"),
            ("1m30s", "90s"),
            ("2 min", "2m"),
            ("0", "0s"),
            ("5", "`5` has no unit"),
            ("-5s", "`-5s` is not a duration"),
            ("1,5s", "`1,5s` is not a duration"),
            ("400d", "`400d` is too long"),
        ] {
            assert_eq!(reprinted::<HumanDuration>(written), meant);
        }
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (written, meant) in
            [("32Mi", "32MiB"), ("1.5 kib", "1536B"), ("2M", "2MB"), ("7", "7B")]
        {
            assert_eq!(reprinted::<Size>(written), meant);
        }
        assert!(reprinted::<Size>("32m").contains("ambiguous"));
    }

    #[test]
    fn rates_are_read_as_people_write_them() {
        for (written, meant) in [
            ("600/min", "600/m"),
            ("5 / 10s", "5/10s"),
            ("10r/s", "10/s"),
            ("0/s", "`0/s` is not a rate"),
            ("1,000/s", "`1,000/s` is not a rate"),
            ("5/0s", "`5/0s` is not a rate"),
        ] {
            assert_eq!(reprinted::<Rate>(written), meant);
        }
    }
}
