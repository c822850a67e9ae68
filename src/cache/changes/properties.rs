//! What must hold of any message on a feed, and of any token in a request.

use std::time::SystemTime;

use http::header::{AUTHORIZATION, COOKIE};

use super::command::FeedMessage;
use super::token;
use crate::http::properties::as_headers;

/// A message's stamps are its first two words, and one more header never makes an answer last longer.
pub fn feed_message(input: &[u8]) {
    if let Some(message) = FeedMessage::parse(input) {
        let words = String::from_utf8_lossy(input);
        let stamps: Vec<_> = words.split(' ').take(2).map(|word| word.parse().ok()).collect();
        assert!(stamps == [Some(message.previous), Some(message.stamp)]);
    }
    let all = as_headers(input, &[AUTHORIZATION, COOKIE]);
    let mut fewer = all.clone();
    fewer.remove(COOKIE);
    let [all, fewer] = [all, fewer].map(|own| token::time_left("/", &own, SystemTime::UNIX_EPOCH));
    assert!(fewer.is_none_or(|longest| all.is_some_and(|own| own <= longest)));
}
