use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::{TempDir, tempdir};

use super::*;

const FILE: &str = ".git/zeroshot-conversations";

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn workspace() -> TempDir {
    folder_with(&[(".git/HEAD", "")])
}

fn packed(id: &str, home: &Path, paths: &[&str]) -> Arc<Packed> {
    let archive = archive::pack(home, paths, 1 << 20).unwrap();
    let tokens_so_far = Usage { input: 10, output: 2, ..Usage::default() };
    Arc::new(Packed { id: id.to_owned(), tokens_so_far, first_execution: 3, archive })
}

fn unpacked(packed: &Packed) -> TempDir {
    let home = tempdir().unwrap();
    archive::unpack(&packed.archive, home.path()).unwrap();
    home
}

#[test]
fn sessions_come_back_from_the_file_without_credentials_or_caches() {
    let long = format!(".cli/projects/{}/one.jsonl", "long-".repeat(40));
    let kept = [(long.as_str(), "made-up-secret"), (".cli.json", "{}")];
    let left_out = [(".cli/projects/auth.json", "a"), (".cli/projects/cache/b", "b"), (".cli/c", "c"), (".npmrc", "d")];
    let home = folder_with(&[&kept[..], &left_out].concat());
    let sessions = PackedSessions::from([
        (1, packed("session-one", home.path(), &[".cli/projects", ".cli.json"])),
        (2, packed("session-two", home.path(), &["missing"])),
    ]);
    let workspace = workspace();
    SealedFile::new(workspace.path(), "made-up key").write(&sessions).unwrap();

    let sealed = fs::read(workspace.path().join(FILE)).unwrap();
    assert!(!String::from_utf8_lossy(&sealed).contains("session-one"));
    let read = SealedFile::new(workspace.path(), "made-up key").read_or_remove().unwrap();
    assert_eq!(read, sessions);
    let new_home = unpacked(&read[&1]);
    for (path, text) in kept {
        assert_eq!(fs::read_to_string(new_home.path().join(path)).unwrap(), text);
    }
    for (path, _) in left_out {
        assert!(!new_home.path().join(path).exists(), "{path}");
    }
}

#[test]
fn a_file_with_another_key_or_with_damage_is_removed() {
    let workspace = workspace();
    let path = workspace.path().join(FILE);
    let file = SealedFile::new(workspace.path(), "made-up key");
    file.write(&PackedSessions::from([(1, packed("one", workspace.path(), &[]))])).unwrap();
    let sealed = fs::read(&path).unwrap();

    assert!(SealedFile::new(workspace.path(), "a successor's key").read_or_remove().is_err());
    assert!(!path.exists());
    for length in [0, 5, sealed.len() - 1] {
        fs::write(&path, &sealed[..length]).unwrap();
        assert!(file.read_or_remove().is_err());
        assert!(!path.exists());
    }
    assert!(file.read_or_remove().unwrap().is_empty());
}

#[test]
fn without_sessions_there_is_no_file() {
    let workspace = folder_with(&[(FILE, "old")]);
    SealedFile::new(workspace.path(), "made-up key").write(&PackedSessions::new()).unwrap();
    assert!(!workspace.path().join(FILE).exists());
}

#[test]
fn links_are_not_followed() {
    let outside = folder_with(&[("projects/private", "text"), ("zeroshot-conversations", "text")]);
    let home = folder_with(&[("sessions/own", "text")]);
    symlink(outside.path(), home.path().join(".cli")).unwrap();
    symlink(outside.path().join("projects/private"), home.path().join("sessions/link")).unwrap();
    let session = packed("one", home.path(), &[".cli/projects", "sessions"]);
    let new_home = unpacked(&session);
    assert!(new_home.path().join("sessions/own").exists());
    assert!(!new_home.path().join(".cli").exists() && !new_home.path().join("sessions/link").exists());

    let workspace = tempdir().unwrap();
    symlink(outside.path(), workspace.path().join(".git")).unwrap();
    let file = SealedFile::new(workspace.path(), "made-up key");
    assert!(file.read_or_remove().unwrap().is_empty());
    assert!(file.write(&PackedSessions::from([(1, session)])).is_err());
    assert_eq!(fs::read_to_string(outside.path().join("zeroshot-conversations")).unwrap(), "text");
}

#[test]
fn a_session_that_is_too_large_is_refused() {
    let home = folder_with(&[("sessions/one", "text")]);
    assert!(archive::pack(home.path(), &["sessions"], 10).is_err());
    fs::File::create(home.path().join("sessions/sparse")).unwrap().set_len(1 << 30).unwrap();
    assert!(archive::pack(home.path(), &["sessions"], usize::MAX).is_err());
}
