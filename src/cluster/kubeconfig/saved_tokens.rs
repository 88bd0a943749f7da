//! Saving a user's new OIDC tokens in the kubeconfig that holds the old ones. Nothing else in the
//! file changes, and a reader sees either all of the old file or all of the new.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use serde_json::Value;

use super::SelectedContext;
use crate::util::json::Fields;
use crate::util::text::decode;
use crate::yaml;

/// How long to wait for another of our processes to refresh. It may have been stopped.
const TURN_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for kubectl's lock file. One that stays longer was left by a crash.
const LOCK_FILE_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_INTERVAL: Duration = Duration::from_millis(20);

/// New values for keys of an `auth-provider`'s `config`.
type Tokens<'a> = &'a [(&'a str, &'a str)];

impl SelectedContext {
    /// Keeps our other processes from refreshing, until the result is dropped. It locks the folder,
    /// because the file is replaced. kubectl's lock file would not do: kubectl does not wait for
    /// it, and would lose tokens that it got meanwhile.
    pub fn wait_for_turn_to_refresh(&self) -> Option<File> {
        let has_user = |path: &&PathBuf| {
            let text = read_text(path).unwrap_or_default();
            let document = first_document(&text).unwrap_or_default();
            document
                .list("/users")
                .iter()
                .any(|user| user["name"] == self.user_name())
        };
        let path = self.regular_files().find(has_user)?.canonicalize().ok()?;
        let folder = File::open(path.parent()?).ok()?;
        wait_until(TURN_TIMEOUT, || {
            !matches!(folder.try_lock(), Err(TryLockError::WouldBlock))
        });
        Some(folder)
    }

    /// Fails if the user's kubeconfig would be left with this refresh token after it is spent.
    pub fn require_place_for_tokens(&self, refresh_token: &str) -> Result<()> {
        let Some(path) = self.file_with(refresh_token) else {
            if self.has_piped_file() {
                bail!("the kubeconfig came through a pipe; give it as a file");
            }
            return Ok(());
        };
        let trial = [("id-token", "a.b.c"), ("refresh-token", "next")];
        self.with_tokens(path, refresh_token, &trial)?;
        let opened = OpenOptions::new().write(true).open(path);
        opened.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(())
    }

    /// Writes the tokens to the user's entry, if that still holds the one that was spent.
    pub fn save_tokens(&self, spent: &str, tokens: Tokens<'_>) -> Result<()> {
        // kubectl writes in place, so a file can be read reliably only under its lock.
        for path in self.regular_files() {
            let _lock = LockFile::take(path);
            if self.holds(path, spent) {
                let text = self.with_tokens(path, spent, tokens)?;
                return replace(path, &text)
                    .with_context(|| format!("cannot write {}", path.display()));
            }
        }
        Ok(())
    }

    fn file_with(&self, refresh_token: &str) -> Option<&PathBuf> {
        self.regular_files()
            .find(|path| self.holds(path, refresh_token))
    }

    fn holds(&self, path: &Path, refresh_token: &str) -> bool {
        let text = read_text(path).unwrap_or_default();
        let mut documents = yaml::documents(&text).unwrap_or_default();
        let mut documents = documents.iter_mut();
        documents
            .any(|document| provider_config(document, self.user_name(), refresh_token).is_some())
    }

    fn with_tokens(&self, path: &Path, spent: &str, tokens: Tokens<'_>) -> Result<String> {
        let edited = edited(&read_text(path)?, self.user_name(), spent, tokens);
        edited.with_context(|| format!("cannot edit the user's entry in {}", path.display()))
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    Ok(decode(&fs::read(path)?).into_owned())
}

fn first_document(text: &str) -> Option<Value> {
    yaml::documents(text).ok()?.into_iter().next()
}

/// The `config` of this user's `auth-provider`, if it holds this refresh token.
fn provider_config<'a>(document: &'a mut Value, user: &str, token: &str) -> Option<&'a mut Value> {
    let mut users = document.get_mut("users")?.as_array_mut()?.iter_mut();
    let entry = users.find(|entry| entry.text("/name") == user)?;
    let config = entry.pointer_mut("/user/auth-provider/config")?;
    (config["refresh-token"] == token).then_some(config)
}

/// The kubeconfig with the new tokens. JSON stays JSON, and YAML keeps its comments.
fn edited(text: &str, user: &str, spent: &str, tokens: Tokens<'_>) -> Option<String> {
    let mut document = first_document(text)?;
    let config = provider_config(&mut document, user, spent)?;
    for (key, token) in tokens {
        config[*key] = (*token).into();
    }
    if serde_json::from_str::<Value>(text).is_ok() {
        return Some(format!("{document:#}\n"));
    }
    let is_only_document = yaml::documents(text).ok()?.len() == 1;
    yaml::rewrite(text, &document).or_else(|| is_only_document.then(|| yaml::to_yaml(&document)))
}

/// Replaces the file that the path leads to. One that cannot be replaced, such as a mounted one or
/// one with several names, is written in place as kubectl does.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = path.canonicalize()?;
    let old = fs::metadata(&path)?;
    let draft = with_ending(&path, &format!(".{:x}.new", fastrand::u64(..)));
    let by_renaming = || {
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(text.as_bytes())?;
        fchown(&file, Some(old.uid()), Some(old.gid()))?;
        file.set_permissions(old.permissions())?;
        file.sync_all()?;
        fs::rename(&draft, &path)
    };
    if old.nlink() == 1 && by_renaming().is_ok() {
        return Ok(());
    }
    let _ = fs::remove_file(&draft);
    // It is not emptied first, so that a full disk does not leave it empty.
    let mut file = OpenOptions::new().write(true).open(&path)?;
    let padding = text.len().saturating_sub(old.len() as usize);
    OpenOptions::new()
        .append(true)
        .open(&path)?
        .write_all(&vec![b'\n'; padding])?;
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)
}

fn with_ending(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

/// The file `KUBECONFIG.lock`, which client-go creates while it edits a kubeconfig.
struct LockFile(PathBuf);

impl LockFile {
    /// `None` if it cannot be had. New tokens must be saved all the same.
    fn take(kubeconfig: &Path) -> Option<Self> {
        let path = with_ending(kubeconfig, ".lock");
        let mut is_ours = false;
        wait_until(LOCK_FILE_TIMEOUT, || {
            let created = File::create_new(&path);
            is_ours = created.is_ok();
            !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        });
        is_ours.then(|| Self(path))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < limit {
        std::thread::sleep(LOCK_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_entry_with_the_spent_token_changes() {
        let entry = |name: &str, token: &str| {
            format!(
                "- name: {name} # mine\n  user:\n    auth-provider:\n      config:\n        \
                 refresh-token: {token}\n"
            )
        };
        let file = |token| {
            format!(
                "users:\n{}{}---\nmore: 1\n",
                entry("a", "old"),
                entry("b", token)
            )
        };
        let tokens = [("refresh-token", "new")];
        assert_eq!(edited(&file("old"), "b", "old", &tokens), Some(file("new")));
        assert_eq!(edited(&file("other"), "b", "old", &tokens), None);
    }

    #[test]
    fn a_file_keeps_its_links_and_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let [file, soft, hard] = ["file", "soft", "hard"].map(|name| folder.path().join(name));
        let mut options = OpenOptions::new();
        options
            .write(true)
            .create_new(true)
            .mode(0o640)
            .open(&file)
            .unwrap();
        let mode = fs::metadata(&file).unwrap().mode();
        std::os::unix::fs::symlink(&file, &soft).unwrap();
        replace(&soft, "first").unwrap();
        assert!(soft.is_symlink() && fs::metadata(&file).unwrap().mode() == mode);
        fs::hard_link(&file, &hard).unwrap();
        for text in ["a longer one", "short"] {
            replace(&soft, text).unwrap();
            assert_eq!(read_text(&hard).unwrap(), text);
        }
        assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    }
}
