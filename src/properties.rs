//! What must hold of each parser for any input. `fuzz/` searches for a breach, and so, briefly, does a test.

type Check = fn(&[u8]);

/// Each has a fuzz target, and a directory in `fuzz/seeds`, of its name.
pub const ALL: [(&str, Check); 28] = [
    ("accept_language", crate::cache::accept_language),
    ("bulk_answer", crate::batch::properties::bulk_answer),
    ("cache_control", crate::http::properties::cache_control),
    ("caller_headers", crate::caller::properties::caller_headers),
    ("config", crate::config::properties::config),
    ("content_coding", crate::http::properties::content_coding),
    ("context_header", crate::context::properties::context_header),
    ("context_origin", crate::context::properties::context_origin),
    ("feed_message", crate::cache::changes::properties::feed_message),
    ("graphql_document", crate::reads::properties::graphql_document),
    ("graphql_request", crate::http::properties::graphql_request),
    ("grpc_batch", crate::batch::properties::grpc_batch),
    ("grpc_message", crate::reads::properties::grpc_message),
    ("http1_framing", crate::http::server::properties::http1_framing),
    ("http1_response", crate::upstream::properties::http1_response),
    ("http2_frames", crate::net::http2_frames),
    ("http2_probe", crate::upstream::http2_probe),
    ("keys_and_variables", crate::config::properties::keys_and_variables),
    ("link_frames", crate::net::link_frames),
    ("manifest", crate::config::properties::manifest),
    ("protocol_detection", crate::http::server::protocol_detection),
    ("request_headers", crate::http::properties::request_headers),
    ("request_target", crate::http::properties::request_target),
    ("route_pattern", crate::config::properties::route_pattern),
    ("socketio", crate::events::properties::socketio),
    ("sse", crate::events::properties::sse),
    ("trace_headers", crate::context::properties::trace_headers),
    ("websocket", crate::events::properties::websocket),
];

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::ALL;

    const INPUTS: usize = 3000;

    fn seeds(target: &str) -> Vec<Vec<u8>> {
        let directory = format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"));
        let mut files: Vec<_> =
            std::fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).collect();
        files.sort();
        files.iter().map(|file| std::fs::read(file).unwrap()).collect()
    }

    fn span(length: usize, random: &mut StdRng) -> std::ops::Range<usize> {
        let start = random.random_range(0..=length);
        let most = *[0, 1, 4, 40].choose(random).unwrap();
        start..length.min(start + random.random_range(0..=most))
    }

    fn mutated(seeds: &[Vec<u8>], random: &mut StdRng) -> Vec<u8> {
        let mut input = seeds.choose(random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            let donor = seeds.choose(random).unwrap();
            let piece = match random.random_range(0..4) {
                0 => vec![random.random()],
                1 => Vec::new(),
                times => donor[span(donor.len(), random)].repeat(times - 1),
            };
            input.splice(span(input.len(), random), piece);
        }
        input
    }

    #[test]
    fn every_parser_keeps_its_promises_on_its_seeds_and_on_mutations_of_them() {
        for (target, check) in ALL {
            let (seeds, mut random) = (seeds(target), StdRng::seed_from_u64(1));
            let mutations = (0..INPUTS).map(|_| mutated(&seeds, &mut random));
            for input in seeds.iter().cloned().chain(mutations) {
                let holds = std::panic::catch_unwind(|| check(&input)).is_ok();
                assert!(holds, "{target}: b\"{}\"", input.escape_ascii());
            }
        }
    }
}
