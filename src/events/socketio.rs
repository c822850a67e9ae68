//! Tells Socket.IO's events from the rest of its protocol, and of Engine.IO's.

use tokio::time::Instant;

use super::flow::Flow;
use super::frames::Message;
use super::label::{self, Label};
use super::notice::NoticeFormat;
use super::policy::CloseReason;

/// Events of further namespaces are reported as dropped in the last of these.
const MAX_NAMESPACES: u8 = 32;
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Debug, PartialEq, Eq)]
enum Packet<'a> {
    /// Includes an event that asks for an ack, since its sender waits for that.
    Protocol,
    Attaching(u32),
    Disconnect(&'a str),
    Event {
        namespace: &'a str,
        arguments: &'a str,
    },
    Unreadable,
}

#[derive(Default)]
pub struct PacketReader {
    /// A packet waits for its attachments, because a client takes nothing else between them.
    unit: Vec<u8>,
    awaited: u32,
}

impl PacketReader {
    pub fn held(&self) -> usize {
        self.unit.len()
    }

    pub fn take(&mut self, message: &Message<'_>, flow: &mut Flow, now: Instant) {
        let text = str::from_utf8(message.payload).unwrap_or_default();
        match packet(text) {
            _ if message.is_binary() => {
                self.attach(message, self.awaited.saturating_sub(1), flow, now);
            }
            Packet::Attaching(count) => self.attach(message, count, flow, now),
            Packet::Protocol => flow.push_protocol(message.framed(), now),
            Packet::Disconnect(namespace) => {
                let channel = channel(&mut flow.notice_format, namespace);
                flow.end_channel(channel, now);
                flow.push_protocol(message.framed(), now);
            }
            Packet::Unreadable => flow.push_event(message.framed(), Label::default(), now),
            Packet::Event { namespace, arguments } => {
                let [name, first] =
                    ["0", "1"].map(|at| label::find(arguments, &[at]).unwrap_or_default());
                let channel = channel(&mut flow.notice_format, namespace);
                let mut label = flow.policy.labeller.of(&label::text_of(name), first, channel);
                label.subject = label.subject.filter(|_| channel < MAX_NAMESPACES);
                flow.push_event(
                    message.framed(),
                    Label { channel: channel.min(MAX_NAMESPACES - 1), ..label },
                    now,
                );
            }
        }
    }

    fn attach(&mut self, message: &Message<'_>, awaited: u32, flow: &mut Flow, now: Instant) {
        self.unit.extend_from_slice(&message.framed());
        self.awaited = awaited;
        if awaited == 0 {
            flow.push_protocol(std::mem::take(&mut self.unit).into(), now);
        } else if self.unit.len() > flow.policy.config.max_message.bytes() {
            flow.close_for(CloseReason::TooLarge, now);
        }
    }
}

/// `MAX_NAMESPACES` for one that there is no room for.
fn channel(notice_format: &mut NoticeFormat, namespace: &str) -> u8 {
    let NoticeFormat::SocketIo(known) = notice_format else { return 0 };
    let has_room = known.len() < MAX_NAMESPACES.into() && namespace.len() <= MAX_NAMESPACE_BYTES;
    if has_room && !known.iter().any(|own| **own == *namespace) {
        known.push(namespace.into());
    }
    (0..).zip(known).find(|(_, own)| ***own == *namespace).map_or(MAX_NAMESPACES, |(at, _)| at)
}

/// `4` is Engine.IO's message, and Socket.IO's packet is `TYPE[ATTACHMENTS-][/NAMESPACE,][ACK]JSON`.
fn packet(text: &str) -> Packet<'_> {
    match text.as_bytes() {
        [b'4', b'2', ..] => {
            let rest = &text[2..];
            let length =
                rest.find(',').filter(|_| rest.starts_with('/')).map_or(0, |comma| comma + 1);
            match rest.split_at(length) {
                (_, rest) if rest.starts_with(|first: char| first.is_ascii_digit()) => {
                    Packet::Protocol
                }
                (namespace, arguments) => Packet::Event { namespace, arguments },
            }
        }
        [b'4', b'5' | b'6', ..] => {
            let count = text[2..].split_once('-').and_then(|(count, _)| count.parse().ok());
            count.map_or(Packet::Unreadable, Packet::Attaching)
        }
        [b'4', b'1', ..] => Packet::Disconnect(&text[2..]),
        [b'4', b'0' | b'3' | b'4', ..] | [b'0'..=b'3' | b'5' | b'6', ..] => Packet::Protocol,
        _ => Packet::Unreadable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_event_that_nobody_waits_on_is_an_event() {
        for text in [r#"0{"sid":"a"}"#, "2", "3probe", "40/a,{}", "431[]", r#"42/a,7["x"]"#] {
            assert_eq!(packet(text), Packet::Protocol, "{text}");
        }
        assert_eq!(packet(r#"452-/a,["x"]"#), Packet::Attaching(2));
        assert_eq!(
            packet(r#"42/a,["x",1]"#),
            Packet::Event { namespace: "/a,", arguments: r#"["x",1]"# }
        );
        assert_eq!(
            packet(r#"42["x",1]"#),
            Packet::Event { namespace: "", arguments: r#"["x",1]"# }
        );
        assert!(
            ["", "4", "4é", "45-", "hello"].iter().all(|text| packet(text) == Packet::Unreadable)
        );
    }
}
