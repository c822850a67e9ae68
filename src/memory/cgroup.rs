//! The memory limit of the cgroup that the sidecar runs in, and how near it is.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// cgroup v1 writes "no limit" as a number, far above this one.
const NO_LIMIT: u64 = 1 << 60;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Low,
    /// Callers' requests are refused.
    High,
    /// So are new connections, and the app's own calls.
    Critical,
}

pub struct Cgroup {
    /// The process's cgroup, and then those above it.
    directories: Vec<PathBuf>,
}

impl Pressure {
    /// `in_flight` is the part of `used` that comes back when requests end. If that is little,
    /// refusing them would not help, and would never stop.
    pub fn of(used: usize, in_flight: usize, limit: usize) -> Self {
        match used / (limit / 8).max(1) {
            _ if in_flight < limit / 8 => Self::Low,
            ..6 => Self::Low,
            6 => Self::High,
            _ => Self::Critical,
        }
    }
}

impl Cgroup {
    pub fn of_this_process() -> Self {
        let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::under(Path::new("/sys/fs/cgroup"), &membership)
    }

    fn under(mounts: &Path, membership: &str) -> Self {
        let path_after = |mark| membership.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let (root, path) = match path_after(":memory:/") {
            Some(path) => (mounts.join("memory"), path),
            None => (mounts.to_owned(), path_after("0::/").unwrap_or_default()),
        };
        // A container may see its own cgroup as the root, and none of the path.
        let cgroups = Path::new(path).ancestors().map(|part| root.join(part));
        Self { directories: cgroups.filter(|cgroup| cgroup.join("memory.stat").exists()).collect() }
    }

    pub fn limit(&self) -> Option<usize> {
        let files = |cgroup: &PathBuf| {
            ["memory.max", "memory.limit_in_bytes"].map(|name| cgroup.join(name))
        };
        let limits = self.directories.iter().flat_map(files).filter_map(|file| number_in(&file));
        limits.filter(|&limit| (limit as u64) < NO_LIMIT).min()
    }

    /// What the process has allocated. The pages of its binary are left out: the kernel can drop them.
    pub fn allocated() -> usize {
        let status = read_to_string("/proc/self/status").unwrap_or_default();
        field(&status, "RssAnon:").unwrap_or(0) << 10
    }

    /// What the kernel holds for the cgroup: in its sockets' buffers, and otherwise.
    pub fn in_kernel(&self) -> (usize, usize) {
        let Some(own) = self.directories.first() else { return (0, 0) };
        if let Some(other) = number_in(&own.join("memory.kmem.usage_in_bytes")) {
            return (number_in(&own.join("memory.kmem.tcp.usage_in_bytes")).unwrap_or(0), other);
        }
        let stat = read_to_string(own.join("memory.stat")).unwrap_or_default();
        (field(&stat, "sock ").unwrap_or(0), field(&stat, "slab ").unwrap_or(0))
    }
}

fn number_in(file: &Path) -> Option<usize> {
    read_to_string(file).ok()?.trim().parse().ok()
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(membership: &str, files: &[(&str, &str)]) -> (Option<usize>, (usize, usize)) {
        let mounts = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = mounts.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let cgroup = Cgroup::under(mounts.path(), membership);
        (cgroup.limit(), cgroup.in_kernel())
    }

    #[test]
    fn cgroup_v2_gives_the_lowest_limit_above_the_process() {
        let files = [
            ("pod/memory.stat", ""),
            ("pod/memory.max", "4096\n"),
            ("pod/own/memory.stat", "anon 1\nsock 20\nslab_reclaimable 4\nslab 30\n"),
            ("pod/own/memory.max", "max\n"),
        ];
        assert_eq!(read("0::/pod/own\n", &files), (Some(4096), (20, 30)));
        assert_eq!(read("0::/\n", &[("memory.stat", ""), ("memory.max", "max\n")]).0, None);
    }

    #[test]
    fn cgroup_v1_is_found_at_the_root_of_a_containers_mount() {
        let with_limit = |limit| {
            let files = [
                ("memory/memory.stat", ""),
                ("memory/memory.limit_in_bytes", limit),
                ("memory/memory.kmem.usage_in_bytes", "30\n"),
                ("memory/memory.kmem.tcp.usage_in_bytes", "20\n"),
            ];
            read("5:cpu:/x\n4:memory:/kubepods/own\n0::/\n", &files)
        };
        assert_eq!(with_limit("4096\n"), (Some(4096), (20, 30)));
        assert_eq!(with_limit("9223372036854771712\n").0, None);
    }

    #[test]
    fn there_is_pressure_only_near_the_limit_and_only_if_requests_hold_the_memory() {
        let found = [191, 192, 224].map(|used| Pressure::of(used, 100, 256));
        assert_eq!(found, [Pressure::Low, Pressure::High, Pressure::Critical]);
        assert_eq!(Pressure::of(250, 31, 256), Pressure::Low);
    }
}
