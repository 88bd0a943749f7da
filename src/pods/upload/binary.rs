//! A Linux binary, and what it needs to run in an image with another libc or none.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use elf::endian::AnyEndian;
use elf::{ElfBytes, abi};

use crate::util::text::{capped, lossy};
use crate::util::units::show_size;

/// The largest file that is read to see whether it is our binary.
const MAX_BINARY_BYTES: u64 = 1 << 30;
/// The libraries that glibc before 2.34 opens for its first name lookup. No ELF header names them.
const NSS_LIBRARIES: [&str; 3] = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"];

/// A CPU architecture, by each of its names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Architecture {
    /// Its name in a node's label `kubernetes.io/arch`.
    pub label: &'static str,
    /// Its name in the output of `uname -m`.
    machine: &'static str,
    elf_machine: u16,
}

impl Architecture {
    pub const ALL: [Self; 5] = [
        Self::new("amd64", "x86_64", abi::EM_X86_64),
        Self::new("arm64", "aarch64", abi::EM_AARCH64),
        Self::new("ppc64le", "ppc64le", abi::EM_PPC64),
        Self::new("s390x", "s390x", abi::EM_S390),
        Self::new("riscv64", "riscv64", abi::EM_RISCV),
    ];

    const fn new(label: &'static str, machine: &'static str, elf_machine: u16) -> Self {
        Self {
            label,
            machine,
            elf_machine,
        }
    }

    pub fn of_machine(machine: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.machine == machine)
    }
}

/// A Linux executable on this machine, with the loader and the libraries that it needs.
#[derive(Clone, Debug)]
pub struct LinuxBinary {
    pub path: PathBuf,
    pub architecture: Architecture,
    /// How much of the file is ever loaded. Symbols and debug information come after that.
    pub loaded_length: u64,
    /// The dynamic loader, which a static binary does not have.
    pub loader: Option<PathBuf>,
    /// The shared libraries, each with the name by which it is asked for.
    pub libraries: Vec<(String, PathBuf)>,
}

/// What the ELF headers say of a program.
pub struct ElfLayout {
    architecture: Architecture,
    pub loaded_length: u64,
    loader: Option<PathBuf>,
}

impl ElfLayout {
    pub fn of(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.starts_with(&abi::ELFMAGIC),
            "it is not a Linux executable"
        );
        let file = ElfBytes::<AnyEndian>::minimal_parse(bytes);
        let file = file.ok().context("it is damaged or cut short")?;
        let architecture = Architecture::ALL
            .into_iter()
            .find(|known| known.elf_machine == file.ehdr.e_machine)
            .context("it is for an architecture that is not supported")?;

        let mut loaded_length = 0;
        let mut loader = None;
        for segment in file.segments().context("it is not a Linux executable")? {
            let content = file.segment_data(&segment);
            let content = content.ok().context("it is damaged or cut short")?;
            loaded_length = loaded_length.max(segment.p_offset + segment.p_filesz);
            if segment.p_type == abi::PT_INTERP {
                loader = Some(PathBuf::from(lossy(content).trim_end_matches('\0')));
            }
        }
        Ok(Self {
            architecture,
            loaded_length,
            loader,
        })
    }
}

impl LinuxBinary {
    /// Reads the executable at `path`. It must hold the text `mark`, as every build of the program
    /// that is meant does.
    pub fn inspect(path: &Path, mark: &str) -> Result<Self> {
        let metadata = path.metadata()?;
        ensure!(metadata.is_file(), "it is not a file");
        ensure!(
            metadata.len() <= MAX_BINARY_BYTES,
            "it is over {}",
            show_size(MAX_BINARY_BYTES)
        );
        let bytes = std::fs::read(path)?;
        let ElfLayout {
            architecture,
            loaded_length,
            loader,
        } = ElfLayout::of(&bytes)?;
        let is_meant = memchr::memmem::find(&bytes, mark.as_bytes()).is_some();
        ensure!(is_meant, "it is not a build of {mark}");
        let libraries = loader.as_deref().map(|loader| libraries(loader, path));
        Ok(Self {
            path: path.into(),
            architecture,
            loaded_length,
            libraries: libraries.transpose()?.unwrap_or_default(),
            loader,
        })
    }
}

impl fmt::Display for LinuxBinary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let with = match self.loader {
            Some(_) => ", with this machine's C libraries",
            None => "",
        };
        let (path, architecture) = (self.path.display(), self.architecture.label);
        write!(f, "{path} (linux/{architecture}{with})")
    }
}

/// The shared libraries of a binary. It asks the loader, as `ldd` does, which runs nothing of the
/// binary.
fn libraries(loader: &Path, binary: &Path) -> Result<Vec<(String, PathBuf)>> {
    let lacking = "it is not static, and this machine lacks";
    let listed = Command::new(loader)
        .env_remove("LD_PRELOAD")
        .arg("--list")
        .arg(std::path::absolute(binary)?)
        .output()
        .with_context(|| format!("{lacking} its loader {loader:?}"))?;
    if !listed.status.success() {
        let why = capped(lossy(&listed.stderr).trim(), 300);
        bail!("{lacking} a library for it: {why}");
    }
    let mut libraries = listed_libraries(&lossy(&listed.stdout));
    let glibc = libraries.iter().find(|(name, _)| name == "libc.so.6");
    if let Some((_, glibc)) = glibc.cloned() {
        let beside = NSS_LIBRARIES.map(|name| (name.to_owned(), glibc.with_file_name(name)));
        libraries.extend(beside.into_iter().filter(|(_, path)| path.exists()));
    }
    libraries.sort();
    libraries.dedup_by(|a, b| a.0 == b.0);
    Ok(libraries)
}

/// The libraries in a loader's listing. Lines of another form than `NAME => PATH (ADDRESS)` are the
/// loader itself, or the kernel's vDSO.
fn listed_libraries(listing: &str) -> Vec<(String, PathBuf)> {
    let library = |line: &str| {
        let (name, rest) = line.trim().split_once(" => ")?;
        let (path, _address) = rest.rsplit_once(" (")?;
        if name.contains('/') || path.is_empty() {
            return None;
        }
        Some((name.into(), path.into()))
    };
    listing.lines().filter_map(library).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_libraries_are_taken_from_a_loaders_listing() {
        let listing = "\tlinux-vdso.so.1 (0x7ffd)\n\tlinux-vdso.so.1 =>  (0x7ffd)\n\
            \tlibc.so.6 => /opt/my libs (old)/libc.so.6 (0x7f01)\n\
            \t/lib64/ld-linux-x86-64.so.2 => /usr/lib64/ld-linux-x86-64.so.2 (0x7f02)\n";
        let libc = ("libc.so.6".into(), "/opt/my libs (old)/libc.so.6".into());
        assert_eq!(listed_libraries(listing), [libc]);
    }
}
