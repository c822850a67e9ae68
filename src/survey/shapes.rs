//! Infers path templates, and counts by them.

use std::collections::BTreeMap;

use http::Method;

use super::view::{CallKind, Counts, Shape};
use crate::http::target::has_dot_segment;

const MAX_SHAPES: usize = 1024;
const MAX_SEGMENTS: usize = 12;
const MAX_LETTERS_IN_A_ROW: usize = 18;
const MAX_WORD_BYTES: usize = 32;
const MAX_IDENTIFIER_BYTES: usize = 128;
/// This many different words at one position mean a parameter. An API has more names near its root.
const WORDS_OF_A_PARAMETER: [usize; 3] = [96, 32, 16];
const ANY: &str = "{}";

#[derive(Default)]
pub struct Shapes {
    by_service: BTreeMap<String, Vec<(Vec<String>, Shape)>>,
    count: usize,
}

/// What one call says of its shape.
#[derive(Clone, Copy)]
pub struct ShapeName<'a> {
    pub service: &'a str,
    pub route: &'a str,
    pub method: &'a Method,
    pub path: &'a str,
    pub kind: &'a CallKind,
}

impl Shapes {
    /// `None` when there is no room, or no pattern could match the path.
    pub fn of(&mut self, name: ShapeName<'_>) -> Option<&mut Shape> {
        let ShapeName { service, route, method, path, kind } = name;
        let is_usual =
            ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "QUERY"].contains(&method.as_str());
        let segments =
            path.strip_prefix('/').filter(|_| is_usual && !has_dot_segment(path))?.split('/');
        let is_literal = if *kind == CallKind::Grpc { is_identifier } else { is_word };
        let segments = segments.map(|segment| if is_literal(segment) { segment } else { ANY });
        let words: Vec<_> =
            [route, method.as_str()].into_iter().chain(segments).take(MAX_SEGMENTS + 3).collect();
        let has_room = self.count < MAX_SHAPES;
        if words.len() > MAX_SEGMENTS + 2 || !(has_room || self.by_service.contains_key(service)) {
            return None;
        }
        if !self.by_service.contains_key(service) {
            self.by_service.insert(service.to_owned(), Vec::new());
        }
        let shapes = self.by_service.get_mut(service)?;
        if find(shapes, kind, &words).is_none() && has_room {
            self.count -= shapes.len();
            add(shapes, name, &words);
            self.count += shapes.len();
        }
        let at = find(shapes, kind, &words)?;
        Some(&mut shapes[at].1)
    }

    pub fn all(&self) -> Vec<Shape> {
        self.by_service.values().flatten().map(|(_, shape)| shape.clone()).collect()
    }
}

/// `**` marks a parameter that was found by its many words, and so stands for words too.
fn find(shapes: &[(Vec<String>, Shape)], kind: &CallKind, words: &[&str]) -> Option<usize> {
    let fits = |own: &[String]| {
        own.len() == words.len()
            && own
                .iter()
                .zip(words)
                .all(|(own, word)| own == word || (own == "**" && !word.is_empty()))
    };
    shapes.iter().position(|(own, shape)| shape.kind == *kind && fits(own))
}

fn add(shapes: &mut Vec<(Vec<String>, Shape)>, name: ShapeName<'_>, words: &[&str]) {
    let (mut words, mut counts): (Vec<String>, _) =
        (words.iter().map(|&word| word.into()).collect(), Counts::default());
    // The many methods of a gRPC service are no parameter.
    for at in (2..words.len()).filter(|_| *name.kind != CallKind::Grpc) {
        let is_sibling = |(own, shape): &(Vec<String>, Shape)| {
            shape.kind == *name.kind
                && own.len() == words.len()
                && !own[at].is_empty()
                && own[..at] == words[..at]
                && own[at + 1..] == words[at + 1..]
        };
        let enough = WORDS_OF_A_PARAMETER[(at - 2).min(2)];
        if shapes.iter().filter(|own| is_sibling(own)).count() >= enough {
            shapes.extract_if(.., |own| is_sibling(own)).for_each(|(_, old)| counts += &old.counts);
            "**".clone_into(&mut words[at]);
        }
    }
    let is_guessed = words[2..].iter().any(|word| word == "**");
    let mut parameters =
        (1..).map(|number| if number == 1 { "{id}".to_owned() } else { format!("{{id{number}}}") });
    let segment = |word: &String| {
        if word == ANY || word == "**" {
            parameters.next().unwrap_or_default()
        } else {
            word.clone()
        }
    };
    let pattern =
        format!("{} /{}", words[1], words[2..].iter().map(segment).collect::<Vec<_>>().join("/"));
    let (service, route, kind) = (name.service.to_owned(), words[0].clone(), name.kind.clone());
    shapes.push((words, Shape { service, route, pattern, kind, counts, is_guessed }));
}

/// Of a gRPC service or method.
fn is_identifier(segment: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.".contains(&byte);
    segment.len() <= MAX_IDENTIFIER_BYTES && segment.bytes().all(is_plain)
}

/// As against an id, a token or anything else that is data. `v2` and `oauth2` are words.
pub fn is_word(segment: &str) -> bool {
    let stem = segment.trim_end_matches(|sign: char| sign.is_ascii_digit());
    let is_plain = stem.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_.".contains(&byte));
    let has_version =
        stem.ends_with(|sign: char| sign.is_ascii_lowercase()) && segment.len() == stem.len() + 1;
    let is_random = stem.bytes().filter(u8::is_ascii_uppercase).count() > 2
        || stem.split(['-', '_', '.']).any(|part| part.len() > MAX_LETTERS_IN_A_ROW);
    segment.len() <= MAX_WORD_BYTES && is_plain && !is_random && (stem == segment || has_version)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patterns(paths: impl IntoIterator<Item = String>) -> Vec<(String, u64)> {
        let mut shapes = Shapes::default();
        for path in paths {
            shapes
                .of(ShapeName {
                    service: "a",
                    route: "",
                    method: &Method::GET,
                    path: &path,
                    kind: &CallKind::Http,
                })
                .into_iter()
                .for_each(|shape| shape.counts.calls += 1);
        }
        shapes.all().into_iter().map(|shape| (shape.pattern, shape.counts.calls)).collect()
    }

    fn word(number: usize) -> String {
        number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
    }

    #[test]
    fn ids_become_parameters_and_words_stay() {
        let paths =
            ["/v2/users/7/keys/0b9f-11", "/v2/users/a@b.c/keys/%3Cb%3E", "/v2/users/me", "/"];
        let expected =
            [("GET /v2/users/{id}/keys/{id2}", 2), ("GET /v2/users/me", 1), ("GET /", 1)];
        assert_eq!(
            patterns(paths.map(String::from)),
            expected.map(|(pattern, calls)| (pattern.into(), calls))
        );
    }

    #[test]
    fn many_words_in_one_place_become_a_parameter_and_keep_their_counts() {
        let paths = (0..500).map(|number| format!("/users/{}/avatar", word(number)));
        assert_eq!(patterns(paths), [("GET /users/{id}/avatar".into(), 500)]);
    }

    #[test]
    fn paths_with_nothing_in_common_fill_the_table_and_no_more() {
        let paths = (0..3000).map(|number| format!("/{0}/{0}", word(number)));
        assert_eq!(patterns(paths).len(), MAX_SHAPES);
    }
}
