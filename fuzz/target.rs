//! Every target: it runs the check that has its binary's name.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let own = nearside::properties::ALL.iter().find(|(name, _)| *name == env!("CARGO_BIN_NAME"));
    own.expect("no check has this target's name").1(input);
});
