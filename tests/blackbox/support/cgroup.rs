//! A container's limit on memory. It needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Removed when it is dropped, which must be after its processes have ended.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn limited_to(bytes: usize) -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = membership.lines().find_map(|line| Some(line.split_once(":memory:/")?.1));
        let mounts = Path::new("/sys/fs/cgroup");
        let parent = own.map_or(mounts.to_owned(), |own| mounts.join("memory").join(own));
        let cgroup = Self(parent.join(format!("nearside-test-{:x}", rand::random::<u64>())));
        fs::create_dir(&cgroup.0).unwrap();
        for (name, value) in [
            ("memory.max", bytes),
            ("memory.limit_in_bytes", bytes),
            // Makes version 1 count socket buffers, as version 2 always does.
            ("memory.kmem.tcp.limit_in_bytes", 64 * bytes),
        ] {
            if cgroup.0.join(name).exists() {
                fs::write(cgroup.0.join(name), value.to_string()).unwrap();
            }
        }
        cgroup
    }

    /// Makes `command` start inside it. Call this before its environment is set.
    pub fn confine(&self, command: &mut Command) {
        let mut shell = Command::new("sh");
        shell.args(["-c", "echo $$ >\"$0/cgroup.procs\" && exec \"$@\""]).arg(&self.0);
        shell.arg(command.get_program()).args(command.get_args());
        *command = shell;
    }

    /// The most bytes that were ever charged to it.
    pub fn peak(&self) -> u64 {
        let read = |name| fs::read_to_string(self.0.join(name));
        let text = read("memory.peak").or_else(|_| read("memory.max_usage_in_bytes"));
        text.unwrap().trim().parse().unwrap()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
