//! Writes log lines on a thread of its own, so that a blocked standard error blocks no request.

use std::io::{self, Write};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::METRICS;

const MAX_BYTES: usize = 1 << 20;
/// The rest is kept for warnings.
const MAX_BYTES_FOR_REQUESTS: usize = MAX_BYTES / 4 * 3;
/// Lets the lines of a busy moment share a write.
const PAUSE: Duration = Duration::from_millis(2);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static SPOOL: Mutex<Spool> = Mutex::new(Spool { lines: Vec::new(), is_writing: false });
static FILLED: Condvar = Condvar::new();
static EMPTIED: Condvar = Condvar::new();

struct Spool {
    lines: Vec<u8>,
    is_writing: bool,
}

/// Takes one whole line with each write.
pub struct SpoolWriter;

impl Write for SpoolWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut spool = SPOOL.lock();
        if spool.lines.len() + line.len() > MAX_BYTES {
            METRICS.log_lines_dropped.inc();
        } else {
            spool.lines.extend_from_slice(line);
            FILLED.notify_one();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Counts a line as dropped if there is no room.
pub fn has_room_for_request() -> bool {
    let has_room = SPOOL.lock().lines.len() < MAX_BYTES_FOR_REQUESTS;
    if !has_room {
        METRICS.log_lines_dropped.inc();
    }
    has_room
}

pub fn start() -> io::Result<()> {
    std::thread::Builder::new().name("log".to_owned()).spawn(write_for_ever).map(drop)
}

/// Before the process ends.
pub fn flush() {
    let is_busy = |spool: &mut Spool| spool.is_writing || !spool.lines.is_empty();
    EMPTIED.wait_while_for(&mut SPOOL.lock(), is_busy, FLUSH_TIMEOUT);
}

fn write_for_ever() {
    loop {
        let lines = {
            let mut spool = SPOOL.lock();
            FILLED.wait_while(&mut spool, |spool| spool.lines.is_empty());
            spool.is_writing = true;
            std::mem::take(&mut spool.lines)
        };
        // With standard error closed, there is nowhere to say so.
        let _ = io::stderr().write_all(&lines);
        SPOOL.lock().is_writing = false;
        EMPTIED.notify_all();
        std::thread::sleep(PAUSE);
    }
}
