//! Does what `git init` and `git remote add` would, without starting a process.

use std::fs;
use std::os::unix::fs::lchown;
use std::path::Path;

use zeroshot_protocol::source::Source;

use crate::git::quote_in_config;
use crate::process::User;
use crate::run::blocking;

/// Of Git's template, there is only what programs expect. Its samples would be most of a small workspace's files.
const FOLDERS: [&str; 8] =
    ["hooks", "info", "objects", "objects/info", "objects/pack", "refs", "refs/heads", "refs/tags"];

/// Makes the repository in `folder` below `root`. None of `owner`'s processes may be running.
pub async fn create(root: &Path, folder: &str, source: &Source, owner: Option<User>) -> anyhow::Result<()> {
    let root = root.to_owned();
    let git_folder = Path::new(folder).join(".git");
    let config = config_for(source);
    blocking(move || {
        let give = |path: &Path| lchown(path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid));
        for name in FOLDERS {
            let path = root.join(&git_folder).join(name);
            fs::create_dir_all(&path)?;
            give(&path)?;
        }
        for (name, text) in [("HEAD", "ref: refs/heads/master\n"), ("config", &config), ("info/exclude", "")] {
            let path = root.join(&git_folder).join(name);
            fs::write(&path, text)?;
            give(&path)?;
        }
        for parent in git_folder.ancestors() {
            give(&root.join(parent))?;
        }
        Ok(())
    })
    .await
}

fn config_for(source: &Source) -> String {
    let (version, extensions) =
        if source.revision.len() == 64 { (1, "[extensions]\n\tobjectformat = sha256\n") } else { (0, "") };
    let url = quote_in_config(&source.url());
    format!(
        "[core]\n\trepositoryformatversion = {version}\n\tfilemode = true\n\tbare = false\n\tlogallrefupdates = true\n\
         {extensions}\
         [remote \"origin\"]\n\turl = {url}\n\tfetch = +refs/heads/*:refs/remotes/origin/*\n"
    )
}
