//! Finds the answers that a write, a purge or a change concerns, at a cost of what it finds.
//!
//! A fetch takes an `EntryTicket` before it is sent, and its entry keeps it. Whatever outdates the answer
//! marks the ticket, so a hit reads one flag, and no answer can slip in behind a purge.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::purge::{Selection, Targets};
use crate::http::target::canonical;
use crate::http::{Change, Digest, ServiceRead, Subject};
use crate::route::Extent;

/// A fetch that outlasts this many subjects is taken as outdated, if it has any of its own.
const MAX_RECENT: usize = 4096;
/// What a tree keeps for one row, with its nodes half full.
const ROW_BYTES: usize = 80;

const WRITTEN: u8 = 1;
const DOUBTFUL: u8 = 2;
const OUTDATED: u8 = 4;

/// A keyed digest of a service's name.
type ServiceKey = u64;
/// Tags are listed under this, since a purge may name one with no service.
const EVERY_SERVICE: ServiceKey = 0;
type TargetRow = (ServiceKey, Arc<str>, u64);
type SubjectRow = (ServiceKey, Subject, u64);

#[derive(Default)]
pub struct EntryIndex {
    hasher: RandomState,
    rows: Mutex<IndexRows>,
}

#[derive(Default)]
struct IndexRows {
    tickets_given: u64,
    by_target: BTreeMap<TargetRow, Arc<Validity>>,
    /// Those that may outlast a write to their path. Purges still find them, and writes need not.
    written: BTreeMap<TargetRow, Arc<Validity>>,
    by_subject: BTreeMap<SubjectRow, Arc<Validity>>,
    /// Those that a change still concerns, and a further doubt does not.
    doubted: BTreeMap<SubjectRow, Arc<Validity>>,
    /// For fetches in flight, whose subjects are not known yet. `None` stands for them all.
    recent: VecDeque<(ServiceKey, Option<Subject>, Instant)>,
    recent_count: usize,
}

/// What has happened to one answer since it was asked for.
#[derive(Debug)]
pub struct Validity {
    id: u64,
    service: ServiceKey,
    target: Arc<str>,
    may_outlast_writes: bool,
    marks: AtomicU8,
    /// How many of its stamps are not known to be among the messages that were heard.
    unconfirmed: AtomicU8,
    slots: Mutex<SmallVec<[Digest; 1]>>,
}

/// Keeps a `Validity` in the index.
pub struct EntryTicket {
    index: Arc<EntryIndex>,
    pub validity: Arc<Validity>,
    recent_count: usize,
    subjects: OnceLock<Box<[(ServiceKey, Subject)]>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Current,
    /// A message may have been missed, so it only covers an error.
    Doubtful,
    Outdated,
}

impl EntryIndex {
    pub fn ticket(
        self: &Arc<Self>,
        service: &str,
        target: &str,
        may_outlast_writes: bool,
    ) -> EntryTicket {
        let (service, target) = (self.key(service), Arc::<str>::from(canonical(target)));
        let mut rows = self.rows.lock();
        rows.tickets_given += 1;
        let validity = Arc::new(Validity {
            id: rows.tickets_given,
            service,
            target,
            may_outlast_writes,
            marks: AtomicU8::new(0),
            unconfirmed: AtomicU8::new(0),
            slots: Mutex::default(),
        });
        rows.by_target.insert(validity.row(), Arc::clone(&validity));
        let (index, recent_count) = (Arc::clone(self), rows.recent_count);
        EntryTicket { index, validity, recent_count, subjects: OnceLock::new() }
    }

    /// `spared` is the write's own answer.
    pub fn write(&self, service: &str, extent: &Extent, spared: Option<&EntryTicket>) {
        let service = self.key(service);
        let ranges: SmallVec<[_; 3]> = match extent {
            Extent::Tree(root) if root.is_empty() => [starting(service, "")].into_iter().collect(),
            Extent::Path(path) | Extent::Tree(path) => {
                let path = canonical(path);
                let below = matches!(extent, Extent::Tree(_)).then(|| format!("{path}/"));
                let prefixes = below.into_iter().chain([format!("{path}?")]);
                let longer = prefixes.map(|prefix| starting(service, &prefix));
                longer.chain([exactly(service, &path)]).collect()
            }
        };
        let spared = spared.map(|ticket| ticket.validity.id);
        let IndexRows { by_target, written, .. } = &mut *self.rows.lock();
        for range in ranges {
            for (row, validity) in by_target.extract_if(range, |row, _| Some(row.2) != spared) {
                validity.mark(WRITTEN);
                if validity.may_outlast_writes {
                    written.insert(row, validity);
                }
            }
        }
    }

    /// Outdates what is selected, and gives it.
    pub fn purge(&self, selection: &Selection, now: Instant) -> Vec<Arc<Validity>> {
        let service = selection.service.as_deref().map(|name| self.key(name));
        let targets = selection.targets.canonical();
        let is_selected = |validity: &mut Arc<Validity>| {
            service.is_none_or(|own| own == validity.service) && targets.include(&validity.target)
        };
        let rows = &mut *self.rows.lock();
        let mut found = Vec::new();
        if let Some(tag) = &selection.tag {
            let tag = Subject::group(tag.as_bytes());
            rows.note_recent(service.unwrap_or(EVERY_SERVICE), Some(tag), now);
            let range = about(EVERY_SERVICE, Some(tag));
            let tagged = rows.by_subject.extract_if(range, |_, own| is_selected(own));
            found.extend(tagged.map(|(_, validity)| validity));
        } else {
            let range = match (service, &targets) {
                (None, _) => every_target(),
                (Some(service), Targets::All) => starting(service, ""),
                (Some(service), Targets::Exactly(target)) => exactly(service, target),
                (Some(service), Targets::StartingWith(prefix)) => starting(service, prefix),
            };
            for tree in [&mut rows.by_target, &mut rows.written] {
                let selected = tree.extract_if(range.clone(), |_, own| is_selected(own));
                found.extend(selected.map(|(_, validity)| validity));
            }
        }
        for validity in &found {
            validity.outdate();
        }
        found
    }

    /// For the answers of one service, or of all.
    pub fn doubt(&self, service: Option<&str>) {
        let range = service.map_or_else(every_target, |name| starting(self.key(name), ""));
        let rows = self.rows.lock();
        let all = rows.by_target.range(range.clone()).chain(rows.written.range(range));
        all.for_each(|(_, validity)| validity.doubt());
    }

    /// For the answers that were built from `service`, whichever service gave them.
    pub fn change(&self, service: &str, change: &Change) {
        self.rows.lock().change(self.key(service), change);
    }

    /// As `change`, for one that has no stamp yet. So fetches in flight must be told of it too.
    pub fn change_here(&self, service: &str, change: &Change, now: Instant) {
        let (service, mut rows) = (self.key(service), self.rows.lock());
        match change {
            Change::Of(subjects) => {
                for subject in subjects {
                    rows.note_recent(service, Some(*subject), now);
                }
            }
            Change::Everything | Change::Unknown => rows.note_recent(service, None, now),
        }
        rows.change(service, change);
    }

    pub fn holds_answers_of(&self, service: &str) -> bool {
        let (range, rows) = (starting(self.key(service), ""), self.rows.lock());
        rows.by_target.range(range.clone()).chain(rows.written.range(range)).next().is_some()
    }

    fn key(&self, service: &str) -> ServiceKey {
        self.hasher.hash_one(service) | 1
    }
}

impl IndexRows {
    fn change(&mut self, service: ServiceKey, change: &Change) {
        let Self { by_subject, doubted, .. } = self;
        let mut outdate = |subject| {
            for tree in [&mut *by_subject, &mut *doubted] {
                let found = tree.extract_if(about(service, subject), |_, _| true);
                found.for_each(|(_, validity)| validity.outdate());
            }
        };
        match change {
            Change::Of(subjects) => subjects.iter().copied().map(Some).for_each(outdate),
            Change::Everything => outdate(None),
            Change::Unknown => {
                let found = by_subject.extract_if(about(service, None), |_, _| true);
                doubted.extend(found.inspect(|(_, validity)| validity.doubt()));
            }
        }
    }

    fn note_recent(&mut self, service: ServiceKey, subject: Option<Subject>, now: Instant) {
        if self.recent.len() == MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((service, subject, now));
        self.recent_count += 1;
    }
}

impl EntryTicket {
    /// Lists the answer under what it has turned out to be about. If one of those was purged or
    /// changed here during its fetch, this outdates it and says when.
    pub fn list(&self, tags: &[Subject], reads: &[ServiceRead], asked: Instant) -> Option<Instant> {
        let Self { index, validity, .. } = self;
        let of_reads = reads.iter().flat_map(|read| {
            let service = index.key(&read.service);
            read.subjects().map(move |subject| (service, subject))
        });
        let of_tags = tags.iter().map(|&tag| (EVERY_SERVICE, tag));
        let subjects = self.subjects.get_or_init(|| of_reads.chain(of_tags).collect());
        if subjects.is_empty() {
            return None;
        }
        let mut rows = index.rows.lock();
        for &(service, subject) in subjects {
            rows.by_subject.insert((service, subject, validity.id), Arc::clone(validity));
        }
        let concerns = |service: ServiceKey, subject: Option<Subject>| {
            let is_tag = subject.is_some_and(|own| tags.contains(&own));
            (is_tag && service == validity.service)
                || subjects
                    .iter()
                    .any(|own| own.0 == service && subject.is_none_or(|one| one == own.1))
        };
        let since = match rows.recent.len().checked_sub(rows.recent_count - self.recent_count) {
            Some(older) => rows.recent.range(older..).find(|own| concerns(own.0, own.1))?.2,
            None => asked,
        };
        validity.outdate();
        Some(since)
    }

    /// What its subjects take in the index.
    pub fn weight(&self) -> usize {
        self.subjects.get().map_or(0, |subjects| subjects.len() * ROW_BYTES)
    }
}

impl Drop for EntryTicket {
    fn drop(&mut self) {
        let (row, mut rows) = (self.validity.row(), self.index.rows.lock());
        if rows.by_target.remove(&row).is_none() {
            rows.written.remove(&row);
        }
        for &(service, subject) in self.subjects.get().into_iter().flatten() {
            let row = (service, subject, row.2);
            if rows.by_subject.remove(&row).is_none() {
                rows.doubted.remove(&row);
            }
        }
    }
}

impl std::fmt::Debug for EntryTicket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.validity.fmt(f)
    }
}

impl Validity {
    /// `after_write` is its standing if all that has happened is a write to its path.
    pub fn standing(&self, after_write: impl FnOnce() -> Standing) -> Standing {
        match self.marks.load(Ordering::Acquire) {
            0 => Standing::Current,
            DOUBTFUL => Standing::Doubtful,
            WRITTEN => after_write(),
            marks if marks & OUTDATED == 0 && after_write() != Standing::Outdated => {
                Standing::Doubtful
            }
            _ => Standing::Outdated,
        }
    }

    pub fn is_untouched(&self) -> bool {
        self.marks.load(Ordering::Acquire) == 0
    }

    pub fn target(&self) -> &str {
        &self.target
    }

    pub fn outdate(&self) {
        self.mark(OUTDATED);
    }

    pub fn doubt(&self) {
        self.mark(DOUBTFUL);
    }

    pub fn await_stamp(&self) {
        self.unconfirmed.fetch_add(1, Ordering::AcqRel);
    }

    pub fn confirm_stamp(&self) {
        self.unconfirmed.fetch_sub(1, Ordering::AcqRel);
    }

    pub fn is_confirmed(&self) -> bool {
        self.unconfirmed.load(Ordering::Acquire) == 0
    }

    /// Where the store has put its entry.
    pub fn slots(&self) -> &Mutex<SmallVec<[Digest; 1]>> {
        &self.slots
    }

    fn mark(&self, mark: u8) {
        self.marks.fetch_or(mark, Ordering::AcqRel);
    }

    fn row(&self) -> TargetRow {
        (self.service, Arc::clone(&self.target), self.id)
    }
}

fn exactly(service: ServiceKey, target: &str) -> Range<TargetRow> {
    let target = Arc::<str>::from(target);
    (service, Arc::clone(&target), 0)..(service, target, u64::MAX)
}

fn starting(service: ServiceKey, prefix: &str) -> Range<TargetRow> {
    (service, prefix.into(), 0)..(service, format!("{prefix}{}", char::MAX).into(), u64::MAX)
}

fn every_target() -> Range<TargetRow> {
    starting(0, "").start..starting(ServiceKey::MAX, "").end
}

/// `None` stands for every subject.
fn about(service: ServiceKey, subject: Option<Subject>) -> Range<SubjectRow> {
    let [first, last] = [0, u64::MAX].map(|bound| subject.unwrap_or(Subject(bound)));
    (service, first, 0)..(service, last, u64::MAX)
}
