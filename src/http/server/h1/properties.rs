//! What must hold of any bytes from an HTTP/1 caller.

use super::framing::Framing;

/// Where reads end changes nothing, and respelling a head changes only the case of its letters.
pub fn http1_framing(input: &[u8]) {
    let follow = |size| {
        let mut framing = Framing::default();
        input.chunks(size).for_each(|piece| framing.feed(piece));
        let requests = (1..8).map(|number| {
            let mut written = input.to_ascii_lowercase();
            framing.take_header_case(number).apply_to_head(&mut written);
            assert!(written.eq_ignore_ascii_case(input));
            (written, framing.is_ambiguous(number), framing.awaits_body(number))
        });
        (requests.collect::<Vec<_>>(), framing.position())
    };
    let whole = follow(usize::MAX);
    assert!([1, 7].into_iter().all(|size| follow(size) == whole));
}
