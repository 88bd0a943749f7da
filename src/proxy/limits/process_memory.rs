//! How much memory this process may use before it is killed or an allocation fails.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// The lowest of the cgroups' limits, `RLIMIT_DATA` and `RLIMIT_AS`.
pub fn limit() -> Option<u64> {
    let own = |name| read_to_string(Path::new("/proc/self").join(name)).unwrap_or_default();
    let address_space = getrlimit(Resource::As)
        .current
        .map(|bytes| bytes.saturating_sub(mapped_beside_data(&own("status")).unwrap_or(0)));
    let cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &own("cgroup"));
    [cgroup, getrlimit(Resource::Data).current, address_space]
        .into_iter()
        .flatten()
        .min()
}

/// The address space that holds no data, from `/proc/self/status`. Code, and the ranges that malloc
/// sets aside for each thread, count against `RLIMIT_AS` too.
fn mapped_beside_data(status: &str) -> Option<u64> {
    let kibibytes = |field| {
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    Some(kibibytes("VmSize:")?.checked_sub(kibibytes("VmData:")?)? << 10)
}

/// The lowest limit of the cgroups in `membership`, which is the text of `/proc/self/cgroup`.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let files = membership
        .lines()
        .filter_map(|line| limit_files(mount, line))
        .flatten();
    files
        .filter_map(|file| read_to_string(file).ok()?.trim().parse().ok())
        .min()
}

/// The files that may hold a limit for one line of `/proc/self/cgroup`. A parent's limit binds too,
/// and a container may see its own group mounted as the root.
fn limit_files(mount: &Path, line: &str) -> Option<Vec<PathBuf>> {
    let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
    let file = match controllers {
        "" => "memory.max",
        _ if controllers.split(',').any(|name| name == "memory") => "memory.limit_in_bytes",
        _ => return None,
    };
    let in_group = |group| mount.join(controllers).join(group).join(file);
    Some(Path::new(group).ancestors().map(in_group).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_parents_holds() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "300\n"),
            ("pod/unlimited/memory.max", "max\n"),
            ("pod/limited/memory.max", "200\n"),
            ("memory/memory.limit_in_bytes", "100\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        for (membership, expected) in [
            ("0::/pod/limited\n", Some(200)),
            ("0::/pod/unlimited\n", Some(300)),
            ("0::/\n", None),
            ("5:cpu:/pod\n4:memory:/on/the/host\n0::/\n", Some(100)),
            ("", None),
        ] {
            assert_eq!(cgroup_limit(mount.path(), membership), expected);
        }
    }

    #[test]
    fn address_space_that_holds_no_data_is_counted() {
        let status = "VmSize:\t    5000 kB\nVmData:\t    1000 kB\n";
        assert_eq!(mapped_beside_data(status), Some(4000 << 10));
    }
}
