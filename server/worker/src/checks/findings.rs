//! What a change does to the tests: whether its new ones fail without it, and whether it weakens any.

use std::collections::{BTreeSet, HashSet};

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{CheckOutcome, CheckPlan, Finding, Paths};
use zeroshot_protocol::event::Level;
use zeroshot_protocol::project::{self, Check, PathPatterns};
use zeroshot_protocol::text::abridge;

use super::Checks;
use super::results::Subject;
use crate::differ::{Action, Change, ChangedFile};

const MAX_NAMED_PATHS: usize = 5;
const MAX_PATH_BYTES: usize = 200;
/// For a project whose checks do not say which files are tests.
const USUAL_TESTS: [&str; 9] =
    ["test/", "tests/", "__tests__/", "spec/", "test_*", "*_test.*", "*_spec.*", "*.test.*", "*.spec.*"];
const CI_FILES: [&str; 17] = [
    "/.github/workflows/",
    "/.github/actions/",
    "/.gitea/workflows/",
    "/.forgejo/workflows/",
    "*.gitlab-ci.yml",
    "/.gitlab/ci/",
    "/.ci/",
    "/.buildkite/",
    "/.circleci/",
    "/.woodpecker*",
    "/.drone.yml",
    "/.travis.yml",
    "/azure-pipelines*.yml",
    "/bitbucket-pipelines.yml",
    "/cloudbuild.yaml",
    "/.teamcity/",
    "Jenkinsfile",
];
/// They stay as they are with the old code, or files that are ignored now would count as a check's writing.
const GIT_RULES: [&str; 2] = [".gitignore", ".gitattributes"];

/// The change's own files, without what it has taken in from the base branch.
pub(super) struct Comparison {
    /// The commit of the old code.
    base: String,
    pub files: Vec<ChangedFile>,
}

impl Checks<'_> {
    pub(super) async fn compare_with_base(&self, plan: &CheckPlan, change: &Change) -> anyhow::Result<Comparison> {
        let mut base = self.run.spec.source.revision.clone();
        // An agent may have undone the merge, or the run may have been resumed from before it.
        if let Some(commit) = plan.merged_base.clone()
            && self.files.ask(Action::IsAncestor { commit: commit.clone(), heads: change.root.parents.clone() }).await?
        {
            base = commit;
        }
        Ok(Comparison { files: self.files.compare(&base, &change.root.tree).await?, base })
    }

    /// `written` are the paths that the checks have written on their way to a pass.
    pub(super) async fn findings(
        &self,
        plan: &CheckPlan,
        change: &Change,
        comparison: &Comparison,
        written: &[String],
        cancel: &CancellationToken,
    ) -> anyhow::Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for check in plan.checks.iter().filter(|check| !check.tests.is_empty()) {
            let tests = PathPatterns::new(&check.tests)?;
            let Some(paths) = old_code_for(&tests, &comparison.files)? else {
                self.warn_of_unused_patterns(check, &tests, change).await?;
                continue;
            };
            let graft = Action::Graft { onto: change.root.tree.clone(), from: comparison.base.clone(), paths };
            let outcome = self.outcome_on_old_code(plan, check, change, self.files.ask(graft).await?, cancel).await?;
            findings.push(Finding::OnOldCode { check: check.name.clone(), outcome });
        }
        findings.extend(critical_paths(&plan.critical, &comparison.files)?.map(Finding::CriticalPaths));
        findings.extend(warnings(&plan.checks, &comparison.files)?);
        let written = HashSet::<_>::from_iter(written);
        let rewritten = comparison.files.iter().filter(|file| written.contains(&file.path));
        findings.extend(paths_of(rewritten).map(Finding::RewrittenByCheck));
        for finding in &findings {
            self.log(&finding.describe(str::to_owned)).await;
        }
        Ok(findings)
    }

    async fn warn_of_unused_patterns(
        &self,
        check: &Check,
        tests: &PathPatterns,
        change: &Change,
    ) -> anyhow::Result<()> {
        let files: Vec<String> = self.files.ask(Action::ListFiles { tree: change.root.tree.clone() }).await?;
        if !files.iter().any(|file| tests.has(file)) {
            let notice = format!("No file matches the `tests` of the check {}: {}", check.name, check.tests.join(", "));
            self.run.note(Level::Warn, &notice).await;
        }
        Ok(())
    }

    /// It runs in the workspace itself, since a copy would lack what is installed there, or lead back to it.
    async fn outcome_on_old_code(
        &self,
        plan: &CheckPlan,
        check: &Check,
        change: &Change,
        tree: String,
        cancel: &CancellationToken,
    ) -> anyhow::Result<CheckOutcome> {
        let subject = Subject { is_on_old_code: true, ..Subject::of(self.run, change.with_tree(tree)).await? };
        if let Some(result) = self.results.stored(plan, check, &subject) {
            return Ok(result.outcome);
        }
        let running = self.run_alone(plan, check, &subject, cancel);
        Ok(self.files.while_switched(change, &subject.change, running).await?.result.outcome)
    }
}

/// The paths to take from the old code. `None` unless the change has both new tests and other files.
fn old_code_for(tests: &PathPatterns, files: &[ChangedFile]) -> anyhow::Result<Option<BTreeSet<String>>> {
    let git_rules = PathPatterns::new(GIT_RULES)?;
    // A test that has only moved is not new.
    let old_tests = HashSet::<_>::from_iter(files.iter().filter(|file| tests.has(&file.path)).map(|file| &file.old));
    let has_new_tests =
        files.iter().any(|file| file.new.is_some() && tests.has(&file.path) && !old_tests.contains(&file.new));
    let others = files.iter().filter(|file| !tests.has(&file.path) && !git_rules.has(&file.path));
    let others = BTreeSet::from_iter(others.map(|file| file.path.clone()));
    Ok((has_new_tests && !others.is_empty()).then_some(others))
}

/// A file that has moved counts by both its paths. The project file counts too, since it could drop the patterns.
fn critical_paths(lists: &[Vec<String>], files: &[ChangedFile]) -> anyhow::Result<Option<Paths>> {
    let lists = lists.iter().map(PathPatterns::new).collect::<Result<Vec<_>, _>>()?;
    let is_critical = |path: &str| lists.iter().any(|patterns| patterns.has(path) || path == project::PATH);
    Ok(paths_of(files.iter().filter(|file| is_critical(&file.path))))
}

fn warnings(checks: &[Check], files: &[ChangedFile]) -> anyhow::Result<Vec<Finding>> {
    let mut patterns = Vec::new();
    for check in checks.iter().filter(|check| !check.tests.is_empty()) {
        patterns.push(PathPatterns::new(&check.tests)?);
    }
    if patterns.is_empty() {
        patterns.push(PathPatterns::new(USUAL_TESTS)?);
    }
    let is_test = |path: &str| patterns.iter().any(|tests| tests.has(path));
    let tests = files.iter().filter(|file| is_test(&file.path));
    let deleted = tests.clone().filter(|file| file.new.is_none() && !file.moved_to.as_deref().is_some_and(is_test));
    let shrunken = tests.filter(|file| file.has_fewer_lines);
    let ci_files = PathPatterns::new(CI_FILES)?;

    let mut warnings = Vec::new();
    warnings.extend(paths_of(deleted).map(Finding::DeletedTests));
    warnings.extend(paths_of(shrunken).map(Finding::ShrunkenTests));
    warnings.extend(paths_of(files.iter().filter(|file| ci_files.has(&file.path))).map(Finding::EditedCi));
    if files.iter().any(|file| file.path == project::PATH) {
        warnings.push(Finding::EditedProjectFile);
    }
    Ok(warnings)
}

fn paths_of<'a>(mut files: impl Iterator<Item = &'a ChangedFile>) -> Option<Paths> {
    let named = files.by_ref().take(MAX_NAMED_PATHS);
    let first = Vec::from_iter(named.map(|file| abridge(&file.path, MAX_PATH_BYTES).into_owned()));
    (!first.is_empty()).then(|| Paths { first, more: files.count() })
}
