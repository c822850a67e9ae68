//! Streams of server-sent events, with the time supplied.

use std::fmt::Write;
use std::time::Duration;

use super::*;
use crate::http::Caller;

struct Tab {
    flow: Flow,
    reader: sse::SseReader,
    seen: String,
}

struct Scene {
    shaper: Shaper,
    now: Instant,
}

impl Scene {
    fn new(json: &str) -> Self {
        let streams = Arc::new(ShapedStreams::default());
        streams.memory.set_max(4 << 20);
        let shaper = Shaper::new("", &serde_json::from_str(json).unwrap(), &streams, None);
        // Later than every budget that the test opens.
        Self { shaper, now: Instant::now() + Duration::from_hours(1) }
    }

    fn tab(&self, user: &str) -> Tab {
        let caller =
            Caller { user: user.parse().ok().filter(|_| !user.is_empty()), ..Caller::default() };
        let flow = Flow::new(&self.shaper.live, &caller, NoticeFormat::Sse);
        Tab { flow, reader: sse::SseReader::default(), seen: String::new() }
    }

    fn send(&self, tab: &mut Tab, text: &str) {
        tab.reader.read(text.as_bytes(), &mut tab.flow, self.now);
    }

    /// The tabs read all that they are sent, and wake only when their flows ask.
    fn pass(&mut self, millis: u64, tabs: &mut [&mut Tab]) {
        for _ in 0..millis {
            for Tab { flow, seen, .. } in tabs.iter_mut().map(|tab| &mut **tab) {
                while !flow.output.is_empty()
                    || flow.next_deadline().is_some_and(|at| at <= self.now)
                {
                    *seen += str::from_utf8(&flow.output.split()).unwrap();
                    flow.advance(self.now);
                }
            }
            self.now += Duration::from_millis(1);
        }
    }
}

impl Tab {
    fn take(&mut self) -> String {
        std::mem::take(&mut self.seen)
    }

    fn count(&mut self) -> usize {
        self.take().matches("data:").count()
    }
}

fn flood(count: usize) -> String {
    (0..count).fold(String::new(), |mut text, number| {
        write!(text, "data: {number:010}\n\n").unwrap();
        text
    })
}

#[test]
fn a_users_tabs_divide_the_rate_and_others_have_their_own() {
    let mut scene = Scene::new(r#"{ "rate": "60/s", "burst": 1 }"#);
    let mut tabs = ["ann", "ann", "ann", "bob", "", ""].map(|user| scene.tab(user));
    for (tab, count) in tabs.iter_mut().zip([2000, 2000, 10, 2000, 2000, 2000]) {
        scene.send(tab, &flood(count));
    }
    scene.pass(10_000, &mut tabs.each_mut());
    assert_eq!(tabs.each_mut().map(Tab::count), [296, 294, 10, 600, 600, 600]);
}

#[test]
fn bytes_have_a_rate_too_and_a_large_event_is_paid_for_afterwards() {
    let mut scene = Scene::new(r#"{ "bytes": "1800" }"#);
    let mut tab = scene.tab("ann");
    scene.send(&mut tab, &format!("data: {}\n\n{}", "x".repeat(9000 - 8), flood(2000)));
    scene.pass(4800, &mut [&mut tab]);
    assert_eq!(tab.count(), 1);
    scene.pass(10_000, &mut [&mut tab]);
    assert_eq!(tab.count(), 1000);
}

#[test]
fn a_critical_event_and_comments_overtake_but_the_id_waits_its_turn() {
    let mut scene = Scene::new(r#"{ "rate": "1/s", "critical": ["done"] }"#);
    let mut tab = scene.tab("ann");
    let sent = "\u{feff}id: 1\r\ndata: a\r\n\r\nid: 2\rretry: 5\rdata: b\r\r:hi\nid: 3\nevent: done\ndata: c\n\nid:4\n\n";
    for byte in sent.as_bytes() {
        tab.reader.read(&[*byte], &mut tab.flow, scene.now);
    }
    scene.pass(1, &mut [&mut tab]);
    assert_eq!(tab.take(), "id: 1\ndata: a\n\nretry: 5\n\n:hi\n\nevent: done\ndata: c\n\n");
    scene.pass(1000, &mut [&mut tab]);
    assert_eq!(tab.take(), "id: 2\ndata: b\n\nid: 3\n\nid:4\n\n");
}

#[test]
fn the_newest_of_one_name_and_id_goes_to_the_back() {
    let mut scene =
        Scene::new(r#"{ "rate": "1/s", "latest_by": "/id", "on_drop": { "emit": "x" } }"#);
    let mut tab = scene.tab("ann");
    let events = [
        ("a", "0", 0),
        ("a", "1", 1),
        ("b", "1", 2),
        ("a", "null", 3),
        ("a", "null", 4),
        ("a", "1", 5),
    ]
    .map(|(name, id, number)| {
        format!("event: {name}\ndata: {{\"id\":{id},\ndata: \"n\":{number}}}\n\n")
    });
    scene.send(&mut tab, &events.concat());
    scene.pass(10_000, &mut [&mut tab]);
    assert_eq!(tab.take(), [0, 2, 3, 4, 5].map(|at| &*events[at]).concat());
}

#[test]
fn old_events_are_dropped_with_one_notice() {
    let json = r#"{ "rate": "1/s", "max_age": "2500ms", "timestamp": "/at", "on_drop": { "emit": "resync" } }"#;
    let mut scene = Scene::new(json);
    let mut tab = scene.tab("ann");
    scene.send(&mut tab, &flood(100));
    scene.pass(2600, &mut [&mut tab]);
    assert_eq!(tab.take(), flood(3));
    scene.send(&mut tab, "data: {\"at\":\"2001-01-01T00:00:00Z\"}\n\n");
    scene.pass(60_000, &mut [&mut tab]);
    assert_eq!(tab.take(), "event: resync\ndata: {\"dropped\":98}\n\n");
}

#[test]
fn an_endless_flood_keeps_the_newest_and_gets_a_notice_now_and_then() {
    let mut scene =
        Scene::new(r#"{ "rate": "1/h", "max_queue": "1KiB", "on_drop": { "emit": "x" } }"#);
    let mut tab = scene.tab("ann");
    for _ in 0..350 {
        scene.send(&mut tab, &flood(10));
        scene.pass(100, &mut [&mut tab]);
    }
    assert_eq!(tab.take().matches("dropped").count(), 3);
}

#[test]
fn stalled_floods_stay_under_the_cap_together_and_leave_room_for_the_quiet() {
    let mut scene = Scene::new(r#"{ "rate": "10/s" }"#);
    let (mut floods, text) = (Vec::new(), flood(6000));
    for _ in 0..6 {
        floods.push(scene.tab(""));
        for tab in &mut floods {
            scene.send(tab, &text);
        }
    }
    let mut quiet = scene.tab("ann");
    assert!(memory::MemoryShare::of(&scene.shaper.live.streams.memory).most() > 1 << 18);
    scene.send(&mut quiet, &flood(50));
    scene.pass(5000, &mut [&mut quiet]);
    assert_eq!(quiet.take(), flood(50));
}

#[test]
fn many_stalled_clients_hold_little_each_and_a_quiet_user_loses_nothing() {
    let (mut scene, text) = (Scene::new("{}"), flood(4000));
    let mut stalled: Vec<_> = (0..150).map(|_| scene.tab("")).collect();
    for tab in &mut stalled {
        scene.send(tab, &text);
    }
    assert!(stalled.iter().map(|tab| tab.flow.output.len()).sum::<usize>() < 4 << 20);
    let mut quiet = scene.tab("ann");
    scene.send(&mut quiet, &flood(20));
    scene.pass(10, &mut [&mut quiet]);
    assert_eq!(quiet.take(), flood(20));
}

#[test]
fn a_large_event_that_was_never_sent_costs_the_users_other_tabs_nothing() {
    let mut scene = Scene::new(r#"{ "bytes": "10KiB" }"#);
    let (mut closing, mut staying) = (scene.tab("ann"), scene.tab("ann"));
    scene.send(
        &mut closing,
        &[30_000, 900_000].map(|size| format!("data: {}\n\n", "x".repeat(size))).concat(),
    );
    drop(closing);
    scene.send(&mut staying, &flood(1));
    scene.pass(3000, &mut [&mut staying]);
    assert_eq!(staying.count(), 1);
}

#[test]
fn a_new_rate_reaches_an_open_stream() {
    let mut scene = Scene::new(r#"{ "rate": "1/h" }"#);
    let mut tab = scene.tab("ann");
    scene.send(&mut tab, &flood(500));
    let (faster, streams) =
        (serde_json::from_str(r#"{ "rate": "1000/s" }"#).unwrap(), Arc::default());
    Shaper::new("", &faster, &streams, Some(&scene.shaper)).apply_to_open_streams();
    scene.pass(3000, &mut [&mut tab]);
    assert_eq!(tab.count(), 500);
}
