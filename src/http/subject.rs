//! What a write may have changed, and what an answer is about. The two meet in a `Subject`.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use super::{Caller, Digest};
use crate::config::{Share, WritesAffect};
use crate::route::Extent;

/// A deeper tree counts as its ancestor at this depth.
const MAX_DEPTH: usize = 4;
/// A change of more subjects becomes one of everything.
const MAX_SUBJECTS: usize = 1024;
const CACHE_GROUPS: HeaderName = HeaderName::from_static("cache-groups");
const CACHE_GROUP_INVALIDATION: HeaderName = HeaderName::from_static("cache-group-invalidation");
const TAG_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("cache-tag"), HeaderName::from_static("surrogate-key")];

/// A digest of a customer, a user, a path, a tree of paths or a group, the same in every sidecar.
/// A collision can only cost a miss.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject(pub u64);

/// What has become of one service's answers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Change {
    Of(Vec<Subject>),
    Everything,
    /// Something may have changed that nobody has told.
    Unknown,
}

impl Subject {
    /// On an answer that any customer's write may change. Every such write names it.
    pub const ANY_CUSTOMER: Self = Self(1);
    /// The same for any user's write.
    pub const ANY_USER: Self = Self(2);
    /// The same for any write that names paths or groups.
    pub const ANY_NAME: Self = Self(3);

    /// The first is for writes that affect a customer, and the second for those that affect a user.
    pub fn of_reader(caller: &Caller, share: Share) -> [Self; 2] {
        let customer = caller.customer.as_ref().filter(|_| share != Share::Everyone);
        let user = Self::user(caller).filter(|_| matches!(share, Share::Exact | Share::User));
        [
            customer.map_or(Self::ANY_CUSTOMER, Self::customer),
            user.or(customer.map(Self::all_users_of)).unwrap_or(Self::ANY_USER),
        ]
    }

    /// The path itself, and the trees that it is in. A path that `is_fixed`, such as `/me`, means
    /// another thing to each caller. Any other names one thing, whoever writes to it.
    pub fn of_path(path: &str, is_fixed: bool) -> impl Iterator<Item = Self> {
        let own = if is_fixed { Self::fixed_path(path) } else { Self::path(path) };
        ancestors(path).map(Self::tree).chain([own])
    }

    /// The groups (RFC 9875) and the tags that a response says it is in.
    pub fn of_response(headers: &HeaderMap) -> Vec<Self> {
        let mut named = groups(headers, &CACHE_GROUPS).unwrap_or_else(|| vec![Self::ANY_NAME]);
        named.extend(Self::tags(headers));
        named
    }

    /// `Cache-Tag` separates with commas and `Surrogate-Key` with spaces. Either is taken in both.
    pub fn tags(headers: &HeaderMap) -> impl Iterator<Item = Self> {
        let lines = TAG_HEADERS.into_iter().flat_map(|name| headers.get_all(name));
        let tags = lines.flat_map(|line| line.as_bytes().split(|byte| b", \t".contains(byte)));
        tags.filter(|tag| !tag.is_empty()).map(Self::group)
    }

    /// The groups that a write's response says it has changed. None if they cannot be read.
    pub fn invalidated_by(headers: &HeaderMap) -> Option<Vec<Self>> {
        groups(headers, &CACHE_GROUP_INVALIDATION)
    }

    pub fn group(name: &[u8]) -> Self {
        Self::of(b'g', &[name])
    }

    fn path(path: &str) -> Self {
        Self::of_decoded(b'p', path)
    }

    fn fixed_path(path: &str) -> Self {
        Self::of_decoded(b'f', path)
    }

    fn tree(root: &str) -> Self {
        Self::of_decoded(b't', root)
    }

    /// A reader and a writer may escape the same path differently.
    fn of_decoded(kind: u8, path: &str) -> Self {
        Self::of(kind, &[&Cow::from(percent_decode_str(path))])
    }

    fn customer(name: &HeaderValue) -> Self {
        Self::of(b'c', &[name.as_bytes()])
    }

    fn all_users_of(customer: &HeaderValue) -> Self {
        Self::of(b'a', &[customer.as_bytes()])
    }

    fn user(caller: &Caller) -> Option<Self> {
        let customer = match &caller.customer {
            Some(customer) => customer.as_bytes(),
            None if caller.has_customers => return None,
            None => b"",
        };
        Some(Self::of(b'u', &[customer, caller.user.as_ref()?.as_bytes()]))
    }

    fn of(kind: u8, parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&[kind]).update(part).update(b"\n");
        }
        Self(Digest(hasher.finalize().into()).short())
    }
}

impl Change {
    /// A writer who is not known well enough affects the next wider circle.
    pub fn by(writer: &Caller, affects: WritesAffect) -> Self {
        let customer = writer.customer.as_ref();
        match (affects, Subject::user(writer), customer) {
            (WritesAffect::User, Some(user), _) => {
                let shared = customer.map(Subject::all_users_of);
                Self::Of([user, Subject::ANY_USER].into_iter().chain(shared).collect())
            }
            (WritesAffect::User | WritesAffect::Customer, _, Some(customer)) => {
                Self::Of(vec![Subject::customer(customer), Subject::ANY_CUSTOMER])
            }
            _ => Self::Everything,
        }
    }

    /// Of the things that a write's own paths name, for every caller.
    pub fn at(extents: &[Extent]) -> Self {
        let paths =
            extents.iter().map(|(Extent::Path(own) | Extent::Tree(own))| Subject::path(own));
        Self::Of(paths.chain(extents.first().map(|_| Subject::ANY_NAME)).collect())
    }

    /// Of these paths and groups, for every caller.
    pub fn to(extents: &[Extent], groups: &[Subject]) -> Self {
        let mut subjects = vec![Subject::ANY_NAME];
        for extent in extents {
            match extent {
                Extent::Path(path) => {
                    subjects.extend([Subject::path, Subject::fixed_path].map(|own| own(path)));
                }
                Extent::Tree(root) if root.is_empty() => return Self::Everything,
                Extent::Tree(root) => {
                    let root = ancestors(root).nth(MAX_DEPTH - 1).unwrap_or(root);
                    subjects.extend(
                        [Subject::path, Subject::fixed_path, Subject::tree].map(|own| own(root)),
                    );
                }
            }
        }
        Self::Of(subjects).and(Self::Of(groups.to_vec()))
    }

    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Of(mut all), Self::Of(more)) => {
                all.extend(more);
                all.sort();
                all.dedup();
                if all.len() > MAX_SUBJECTS { Self::Everything } else { Self::Of(all) }
            }
            (Self::Unknown, Self::Unknown) => Self::Unknown,
            _ => Self::Everything,
        }
    }
}

/// For `/a/b/c`: `/a` and `/a/b`.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).take(MAX_DEPTH).map(|(end, _)| &path[..end])
}

/// `None` unless every line is a list of strings.
fn groups(headers: &HeaderMap, name: &HeaderName) -> Option<Vec<Subject>> {
    let mut groups = Vec::new();
    for line in headers.get_all(name) {
        for member in sfv::Parser::new(line).parse::<sfv::List>().ok()? {
            let sfv::ListEntry::Item(item) = member else { return None };
            groups.push(Subject::group(item.bare_item.as_string()?.as_str().as_bytes()));
        }
    }
    Some(groups)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::fields::from_lines;

    /// Written as `customer/user`.
    fn caller(name: &str) -> Caller {
        let (customer, user) = name.split_once('/').unwrap();
        let part = |text: &str| (!text.is_empty()).then(|| text.parse().unwrap());
        let (customer, user) = (part(customer), part(user));
        Caller { customer, user, has_customers: true, ..Caller::default() }
    }

    fn concerns(change: &Change, read: impl IntoIterator<Item = Subject>) -> bool {
        let Change::Of(named) = change else { return true };
        read.into_iter().any(|own| named.contains(&own))
    }

    #[test]
    fn a_write_reaches_its_own_circle_and_all_that_is_shared_with_it() {
        use {Share::*, WritesAffect as By};
        for (writer, affects, reader, share, expected) in [
            ("a/1", By::Service, "b/2", User, true),
            ("a/1", By::Customer, "a/2", User, true),
            ("a/1", By::Customer, "b/1", Exact, false),
            ("a/1", By::Customer, "b/1", Everyone, true),
            ("a/1", By::Customer, "/1", Exact, true),
            ("/1", By::Customer, "b/2", User, true),
            ("a/1", By::User, "a/1", Exact, true),
            ("a/1", By::User, "a/2", User, false),
            ("a/1", By::User, "a/2", Customer, true),
            ("a/1", By::User, "a/", Exact, true),
            ("a/1", By::User, "b/1", Customer, false),
            ("a/1", By::User, "b/2", Everyone, true),
            ("a/", By::User, "a/2", User, true),
            ("a/", By::User, "b/2", User, false),
        ] {
            let (change, read) =
                (Change::by(&caller(writer), affects), Subject::of_reader(&caller(reader), share));
            assert_eq!(
                concerns(&change, read),
                expected,
                "{writer} {affects:?} {reader} {share:?}"
            );
        }
    }

    #[test]
    fn a_tree_covers_its_root_and_all_below_it_at_any_depth() {
        for (root, path, expected) in [
            ("/a", "/a", true),
            ("/a", "/a/b/c/d/e/f", true),
            ("/a", "/ab", false),
            ("/a/b", "/a", false),
            ("/a/b/c/d", "/a/b/c/d/e", true),
            ("/a/b/c/d/e/f", "/a/b/c/d/e/f/g", true),
            ("", "/z", true),
            ("/a@b", "/a%40b/c", true),
        ] {
            let change = Change::to(&[Extent::Tree(root.into())], &[]);
            for is_fixed in [false, true] {
                assert_eq!(
                    concerns(&change, Subject::of_path(path, is_fixed)),
                    expected,
                    "{root} {path}"
                );
            }
        }
    }

    #[test]
    fn groups_are_strings_and_an_unreadable_list_is_in_them_all() {
        let written = from_lines(&[r#"cache-group-invalidation: "a, b";x=1, "c""#]);
        let change = Change::to(&[], &Subject::invalidated_by(&written).unwrap());
        let is_concerned = |line| concerns(&change, Subject::of_response(&from_lines(&[line])));
        assert!(is_concerned(r#"cache-groups: "z", "a, b""#) && is_concerned("cache-groups: z"));
        assert!(!is_concerned(r#"cache-groups: "a", "C""#));
        assert_eq!(Subject::invalidated_by(&from_lines(&["cache-group-invalidation: a"])), None);
    }
}
