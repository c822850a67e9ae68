//! The ways in which servers read a path, so that no way of writing it can bypass a rule.

use std::cell::OnceCell;

use http::Method;
use percent_encoding::percent_decode_str;

use super::Pattern;

/// Each is a choice on which servers differ, and a reading is any set of them.
const SPLITS_AT_ESCAPED_SLASH: u8 = 1;
const SPLITS_AT_BACKSLASH: u8 = 2;
const SPLITS_AT_ESCAPED_BACKSLASH: u8 = 4;
const DROPS_PARAMETERS: u8 = 8;
const RESOLVES_DOTS: u8 = 16;
const RESOLVES_ESCAPED_DOTS: u8 = 32;
const MERGES_SLASHES_FIRST: u8 = 64;
/// A URL parser takes the `x` of `//x/a` for a host.
const KEEPS_FIRST_SEGMENT: u8 = 128;
/// A path whose readings would take more bytes together is not read, and may be any path.
const MAX_BYTES_READ: usize = 128 << 10;

type Segments = Vec<Vec<u8>>;

/// A request's method, and every path that a server might take its own for.
pub struct PathReadings<'a> {
    method: &'a Method,
    sent: &'a str,
    /// Empty for a path that all servers read alike.
    decoded: OnceCell<Option<Vec<Segments>>>,
}

impl<'a> PathReadings<'a> {
    pub fn of(method: &'a Method, sent: &'a str) -> Self {
        Self { method, sent, decoded: OnceCell::new() }
    }

    /// Whether some server would take the request for one of these. Case is ignored, and so are
    /// repeated and final slashes.
    pub fn may_be(&self, patterns: &[Pattern]) -> bool {
        patterns.iter().any(|pattern| {
            pattern.resembles(self.method, plain_segments(self.sent))
                || self.decoded().is_none_or(|all| all.iter().any(|one| self.fits(pattern, one)))
        })
    }

    /// Whether a server that decodes and resolves everything would.
    pub fn is_likely(&self, patterns: &[Pattern]) -> bool {
        patterns.iter().any(|pattern| pattern.resembles(self.method, self.segments()))
    }

    /// Whether every server would.
    pub fn is_surely(&self, patterns: &[Pattern]) -> bool {
        patterns.iter().any(|pattern| {
            pattern.matches(self.method, self.sent)
                && self.decoded().is_some_and(|all| all.iter().all(|one| self.fits(pattern, one)))
        })
    }

    /// Whether a rule with this `match` and `except` applies. Doubt counts against the request.
    pub fn is_within(&self, patterns: &[Pattern], except: &[Pattern]) -> bool {
        (patterns.is_empty() || self.may_be(patterns)) && !self.is_surely(except)
    }

    /// The segments that all spellings of one path have in common, but for case.
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> {
        let sent = plain_segments(if self.decoded().is_some_and(<[_]>::is_empty) {
            self.sent
        } else {
            ""
        });
        sent.chain(self.decoded().and_then(<[_]>::first).into_iter().flatten().map(Vec::as_slice))
    }

    fn decoded(&self) -> Option<&[Segments]> {
        let read_all = || {
            let is_odd = self.sent.bytes().any(|byte| matches!(byte, b'%' | b';' | b'\\'))
                || self.sent.as_bytes().windows(2).any(|pair| matches!(pair, b"/." | b"//"));
            if !is_odd {
                return Some(Vec::new());
            }
            let idle = !choices_that_matter(self.sent);
            let sets = (0..=u8::MAX).rev().filter(|choices| choices & idle == idle);
            let is_affordable = self.sent.len() << idle.count_zeros() <= MAX_BYTES_READ;
            is_affordable.then(|| sets.map(|choices| read(self.sent, choices)).collect())
        };
        self.decoded.get_or_init(read_all).as_deref()
    }

    fn fits(&self, pattern: &Pattern, reading: &Segments) -> bool {
        pattern.resembles(self.method, reading.iter().map(Vec::as_slice))
    }
}

fn plain_segments(path: &str) -> impl Iterator<Item = &[u8]> {
    path.as_bytes().split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
}

fn choices_that_matter(path: &str) -> u8 {
    let path = path.to_ascii_lowercase();
    let has = |signs: &[&str]| signs.iter().any(|sign| path.contains(sign));
    let has_dots = has(&["..", "/.", "\\.", "%2e", "%2f.", "%5c."]);
    [
        (SPLITS_AT_ESCAPED_SLASH, has(&["%2f"])),
        (SPLITS_AT_BACKSLASH, has(&["\\"])),
        (SPLITS_AT_ESCAPED_BACKSLASH, has(&["%5c"])),
        (DROPS_PARAMETERS, has(&[";", "%3b"])),
        (RESOLVES_DOTS | MERGES_SLASHES_FIRST, has_dots),
        (RESOLVES_ESCAPED_DOTS, has(&["%2e"])),
        (KEEPS_FIRST_SEGMENT, path.starts_with("//") || path.starts_with("/\\")),
    ]
    .into_iter()
    .fold(0, |all, (choice, matters)| if matters { all | choice } else { all })
}

fn read(path: &str, choices: u8) -> Segments {
    let does = |choice| choices & choice != 0;
    let mut path = path.to_ascii_lowercase();
    for (choice, written, meant) in [
        (SPLITS_AT_ESCAPED_SLASH, "%2f", "/"),
        (SPLITS_AT_BACKSLASH, "\\", "/"),
        (SPLITS_AT_ESCAPED_BACKSLASH, "%5c", "/"),
        (DROPS_PARAMETERS, "%3b", ";"),
        (RESOLVES_ESCAPED_DOTS, "%2e", "."),
    ] {
        if does(choice) {
            path = path.replace(written, meant);
        }
    }
    let (mut segments, mut is_host) = (Vec::new(), !does(KEEPS_FIRST_SEGMENT));
    for segment in path.split('/') {
        match segment.split(|sign| does(DROPS_PARAMETERS) && sign == ';').next().unwrap_or_default()
        {
            _ if is_host => is_host = segment.is_empty(),
            "" if does(MERGES_SLASHES_FIRST) => {}
            "." if does(RESOLVES_DOTS) => {}
            ".." if does(RESOLVES_DOTS) => drop(segments.pop()),
            other => segments.push(other),
        }
    }
    let named = segments.into_iter().filter(|segment| !segment.is_empty());
    named.map(|segment| percent_decode_str(segment).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(text: &str) -> [Pattern; 1] {
        [text.parse().unwrap()]
    }

    #[test]
    fn no_spelling_of_a_path_escapes_its_pattern() {
        for path in [
            "/internal",
            "//internal/x",
            "/INTERNAL/",
            "/%69nternal/x",
            "/a/../internal",
            "/a/%2e%2E/internal",
            "/a%2F..%2Finternal",
            "/a\\..\\internal",
            "/a/..;x/internal",
            "/internal;x=1/y",
            "/./internal",
            "/a//../internal",
            "/a/../internal//../x",
            "/%69nternal/../x",
            "/../../internal",
            "/x\\y/..%2Finternal",
            "/x%5Cy/..%2Finternal",
            "/x%2Fy\\..\\internal",
            "//x/internal",
            "/\\x/internal",
            "/x/../internal/%2e%2e/y",
            &"/..;%2f%5c".repeat(2000),
        ] {
            assert!(
                PathReadings::of(&Method::GET, path).may_be(&patterns("/internal/**")),
                "{path}"
            );
        }
        for path in ["/", "/internals", "/a/internal", "/a%2Finternal", "/.well-known/internal"] {
            assert!(
                !PathReadings::of(&Method::GET, path).may_be(&patterns("/internal/**")),
                "{path}"
            );
        }
    }

    #[test]
    fn an_exception_holds_only_if_every_server_would_agree() {
        let is_public =
            |path| PathReadings::of(&Method::GET, path).is_surely(&patterns("/public/**"));
        assert!(["/public/a%20b", "/public/a/../b", "/public/.x"].into_iter().all(is_public));
        assert!(!["/public/../me", "/public/..%2Fme", "/PUBLIC/a"].into_iter().any(is_public));
    }

    #[test]
    fn spellings_of_one_path_have_the_same_segments() {
        for path in ["/a/b", "//a/b/", "/%61/./b;v=1", "/a/x/../b"] {
            let readings = PathReadings::of(&Method::GET, path);
            assert_eq!(readings.segments().collect::<Vec<_>>(), [b"a", b"b"], "{path}");
        }
    }
}
