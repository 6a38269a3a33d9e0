//! The images that hold the results of setups (`--cache-setups`). `workspaces/caches/setups.rs` decides whom each serves.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use bollard::errors::Error;
use bollard::models::{ContainerConfig, ImageSummary};
use bollard::query_parameters::{
    CommitContainerOptions, InspectImageOptions, ListImagesOptions, RemoveImageOptions, TagImageOptions,
};
use tokio::sync::RwLock;
use uuid::Uuid;
use zeroshot_worker::host::RunFolder;

use super::container::Image;
use super::daemon::Daemon;

/// The ID of the image on which the setup ran. Containers inherit it.
pub const BASE_LABEL: &str = "zeroshot-target.setup-base";
const BASE_BYTES_LABEL: &str = "zeroshot-target.setup-base-bytes";
const RECORD_LABEL: &str = "zeroshot-target.setup";
/// The daemon answers only when it has copied, or deleted, every file.
const TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Clone)]
pub struct SetupImage {
    pub id: String,
    /// `None` if it was never finished, or is being removed. It then serves no run.
    pub name: Option<String>,
    /// What was given to [`SetupImages::commit`].
    pub record: String,
    pub made_at: SystemTime,
    /// Without its base.
    pub bytes: u64,
}

pub struct SetupImages {
    daemon: Daemon,
    base_names: Vec<String>,
    /// All that the operator's settings give a setup.
    pub server_settings: String,
    /// Held for reading until a new image has its name, so that it is not taken for an unfinished one.
    naming: RwLock<()>,
}

impl SetupImages {
    pub(super) fn new(daemon: Daemon, base_names: Vec<String>, server_settings: String) -> Self {
        Self { daemon, base_names, server_settings, naming: RwLock::default() }
    }

    /// The ID of the image in which a setup would run now.
    pub async fn base(&self) -> anyhow::Result<String> {
        Ok(Image::find(&self.daemon, &self.base_names).await?.id)
    }

    pub async fn list(&self) -> anyhow::Result<Vec<SetupImage>> {
        let mut filters = self.daemon.own_filter();
        filters.entry("label".to_owned()).or_default().push(RECORD_LABEL.to_owned());
        let options = ListImagesOptions { filters: Some(filters), ..Default::default() };
        let found = self.daemon.api.list_images(Some(options)).await;
        let found = found.map_err(|error| self.daemon.describe_error(error))?;
        Ok(found.into_iter().filter_map(|image| self.read(image)).collect())
    }

    /// `None` for an image that the operator has named, or built on one of ours.
    fn read(&self, mut image: ImageSummary) -> Option<SetupImage> {
        image.repo_tags.retain(|name| name != "<none>:<none>");
        let prefix = format!("{}:", self.repository());
        let name = image.repo_tags.iter().find(|name| name.starts_with(&prefix)).cloned();
        if name.is_none() && !image.repo_tags.is_empty() {
            return None;
        }
        let base_bytes = image.labels.get(BASE_BYTES_LABEL).and_then(|bytes| bytes.parse().ok()).unwrap_or(0);
        Some(SetupImage {
            name,
            record: image.labels.remove(RECORD_LABEL)?,
            made_at: SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(image.created.try_into().ok()?))?,
            bytes: u64::try_from(image.size.saturating_sub(base_bytes)).unwrap_or(0),
            id: image.id,
        })
    }

    /// Makes an image of the folder's container, which runs on `base`. Returns its ID.
    ///
    /// The image gets its name in a second request. If the caller gives up, the daemon may still make the image when
    /// the run has gone on, and that one must serve no run.
    pub async fn commit(&self, folder: &RunFolder, base: &str, record: String) -> anyhow::Result<String> {
        let api = self.daemon.api.clone().with_timeout(TIMEOUT);
        let container = self.daemon.name(&folder.name());
        let _naming = self.naming.read().await;
        let committing = async {
            let base_bytes = api.inspect_image(base, None::<InspectImageOptions>).await?.size.unwrap_or(0);
            let labels =
                [(BASE_LABEL, base.to_owned()), (BASE_BYTES_LABEL, base_bytes.to_string()), (RECORD_LABEL, record)];
            let config = ContainerConfig { labels: self.daemon.labels(labels), ..Default::default() };
            // Only the idle worker is running, and it must be able to answer a stop or the next server.
            let options = CommitContainerOptions { container: Some(container), pause: false, ..Default::default() };
            let id = api.commit_container(options, config).await?.id;
            let name =
                TagImageOptions { repo: Some(self.repository()), tag: Some(Uuid::now_v7().simple().to_string()) };
            api.tag_image(&id, Some(name)).await?;
            Ok(id)
        };
        committing.await.map_err(|error| self.daemon.describe_error(error))
    }

    /// An image that a container uses only loses its name, and can be removed when that has gone.
    pub async fn remove(&self, image: &SetupImage) -> anyhow::Result<()> {
        let no_commit = self.naming.try_write().ok();
        let target = match &image.name {
            Some(name) => name,
            // It may have got its name since it was listed.
            None if no_commit.is_some() && self.has_no_name(&image.id).await? => &image.id,
            None => return Ok(()),
        };
        drop(no_commit);
        // The base is the operator's, even if it has lost its name.
        let options = RemoveImageOptions { force: image.name.is_some(), noprune: true, ..Default::default() };
        match self.daemon.api.clone().with_timeout(TIMEOUT).remove_image(target, Some(options), None).await {
            Err(Error::DockerResponseServerError { status_code: 409, .. }) => Ok(()),
            answer => {
                self.daemon.if_found(answer).map(drop).with_context(|| format!("cannot remove the image {target}"))
            }
        }
    }

    async fn has_no_name(&self, id: &str) -> anyhow::Result<bool> {
        let found = self.daemon.if_found(self.daemon.api.inspect_image(id, None::<InspectImageOptions>).await)?;
        Ok(found.and_then(|image| image.repo_tags).is_none_or(|names| names.is_empty()))
    }

    fn repository(&self) -> String {
        self.daemon.name("setup")
    }
}
