//! What must hold of the first bytes of any connection.

use super::{Detected, ENOUGH_BYTES, judge, suspect};

/// More bytes never change a verdict, and a guarded port takes for HTTP whatever an open one does.
pub fn protocol_detection(input: &[u8]) {
    let input = &input[..input.len().min(ENOUGH_BYTES - 1).min(300)];
    for read in [judge, suspect] {
        let first = (0..=input.len()).find_map(|length| read(&input[..length]));
        assert_eq!(first, read(input));
    }
    if input.first().is_some_and(u8::is_ascii_uppercase)
        && matches!(judge(input), Some(Detected::Http1 | Detected::Http2))
    {
        assert_eq!(suspect(input), Some(Detected::Http1));
    }
}
