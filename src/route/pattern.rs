//! Route patterns: `[METHOD] PATH`, where `{name}` is one segment and `**` the rest.

use std::borrow::Cow;
use std::fmt;

use http::Method;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pattern {
    method: Option<Method>,
    segments: Vec<Segment>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Segment {
    Literal(String),
    Parameter(String),
    Rest,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Extent {
    Path(String),
    /// A path and all below it. The root is the empty string.
    Tree(String),
}

impl Pattern {
    pub fn new(method: Option<Method>, segments: Vec<Segment>) -> Self {
        Self { method, segments }
    }

    /// `path` is as sent, without the query. `GET` covers `HEAD`, as it does in servers.
    pub fn matches(&self, method: &Method, path: &str) -> bool {
        self.allows(method) && self.matches_path(path)
    }

    pub fn allows(&self, method: &Method) -> bool {
        self.method
            .as_ref()
            .is_none_or(|own| own == method || (own == Method::GET && method == Method::HEAD))
    }

    /// Whether a lenient server would match these segments, which are not empty, whatever their case.
    pub(super) fn resembles<'a>(
        &self,
        method: &Method,
        mut sent: impl Iterator<Item = &'a [u8]>,
    ) -> bool {
        let is_method = |own: &Method| own.as_str().eq_ignore_ascii_case(method.as_str());
        if !(self.allows(method) || self.method.as_ref().is_some_and(is_method)) {
            return false;
        }
        for segment in &self.segments {
            let fits = match segment {
                Segment::Rest => return true,
                Segment::Parameter(_) => sent.next().is_some(),
                Segment::Literal(literal) if literal.is_empty() => true,
                Segment::Literal(literal) => sent.next().is_some_and(|text| {
                    let decoded = || Cow::from(percent_decode_str(literal));
                    text.eq_ignore_ascii_case(literal.as_bytes())
                        || (literal.contains('%') && text.eq_ignore_ascii_case(&decoded()))
                }),
            };
            if !fits {
                return false;
            }
        }
        sent.next().is_none()
    }

    pub fn only_reads(&self) -> bool {
        self.method.as_ref().is_some_and(Method::is_safe)
    }

    pub fn only_posts(&self) -> bool {
        self.method == Some(Method::POST)
    }

    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.segments.iter().filter_map(Segment::parameter)
    }

    /// Each parameter's name and its value, in a path that matches.
    pub fn arguments<'a>(&'a self, path: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let pairs = self.segments.iter().zip(path.split('/').skip(1));
        pairs.filter_map(|(segment, value)| Some((segment.parameter()?, value)))
    }

    /// The paths that it names once `argument` has filled in what it can.
    pub fn fill<'a>(&self, argument: impl Fn(&str) -> Option<&'a str>) -> Extent {
        let mut path = String::new();
        for segment in &self.segments {
            let text = match segment {
                Segment::Literal(text) => Some(text.as_str()),
                Segment::Parameter(name) => argument(name),
                Segment::Rest => None,
            };
            let Some(text) = text else { return Extent::Tree(path) };
            path.push('/');
            path.push_str(text);
        }
        Extent::Path(path)
    }

    /// Without the method.
    pub fn path(&self) -> String {
        Self { method: None, segments: self.segments.clone() }.to_string()
    }

    pub fn is_open_ended(&self) -> bool {
        self.segments.last() == Some(&Segment::Rest)
    }

    fn matches_path(&self, path: &str) -> bool {
        let Some(path) = path.strip_prefix('/') else { return false };
        let mut sent = path.as_bytes().split(|&byte| byte == b'/');
        for segment in &self.segments {
            match (segment, sent.next()) {
                (Segment::Rest, _) => return true,
                (Segment::Literal(literal), Some(text)) if literal.as_bytes() == text => {}
                (Segment::Parameter(_), Some([_, ..])) => {}
                _ => return false,
            }
        }
        sent.next().is_none()
    }
}

impl Segment {
    fn parameter(&self) -> Option<&str> {
        if let Self::Parameter(name) = self { Some(name) } else { None }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.method.iter().try_for_each(|method| write!(f, "{method} "))?;
        self.segments.iter().try_for_each(|segment| match segment {
            Segment::Literal(text) => write!(f, "/{text}"),
            Segment::Parameter(name) => write!(f, "/{{{name}}}"),
            Segment::Rest => f.write_str("/**"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, request: &str) -> bool {
        let (method, path) = request.split_once(' ').unwrap();
        pattern.parse::<Pattern>().unwrap().matches(&method.parse().unwrap(), path)
    }

    #[test]
    fn a_parameter_is_exactly_one_segment() {
        assert!(matches("GET /users/{id}", "GET /users/7"));
        assert!(matches("GET /users/{id}", "HEAD /users/a%2Fb"));
        for miss in ["GET /users/", "GET /users/7/", "GET /users/7/x", "GET /users", "PUT /users/7"]
        {
            assert!(!matches("GET /users/{id}", miss), "{miss}");
        }
    }

    #[test]
    fn two_stars_are_the_rest_even_when_there_is_none() {
        for hit in ["GET /api", "PUT /api/", "GET /api/a/b"] {
            assert!(matches("/api/**", hit), "{hit}");
        }
        assert!(!matches("/api/**", "GET /apix"));
    }

    #[test]
    fn other_routers_syntax_is_refused_rather_than_taken_literally() {
        for bad in ["/users/:id", "/users/*", "/a/**/b", "users", "GET,PUT /a", "/a?b=1", "/{}"] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }
}
