//! The real Codex and Claude Code change idna, a project from PyPI, whose own suite is the check. The model is scripted.

use std::process::Command;

use testkit::checks::{PROJECT_FILE, check};
use testkit::forge::Site;
use testkit::forge::project::Project;
use testkit::machine::project_file;
use testkit::model::{Model, Prompt, Reply};
use testkit::process::stdout_of;
use testkit::service::LOOPBACK;
use testkit::{World, assert_contains, json};

/// It also strips the dot that ends a fully qualified name, which the project's own tests notice.
const HASTY_EDIT: &str = r#"
sed -i '0,/^    trailing_dot = False$/s//    s = s.rstrip("\\n.")\n&/' idna/core.py
cat >tests/test_line_end.py <<'END'
import unittest

import idna


class LineEndTests(unittest.TestCase):
    def test_a_line_end_is_ignored(self):
        self.assertEqual(idna.encode("example.com\n"), b"example.com")
END
"#;
const REPAIR: &str = r#"sed -i 's/rstrip("\\n.")/rstrip("\\n")/' idna/core.py && zeroshot-check tests"#;

fn play(prompt: &Prompt) -> Reply {
    let verdict =
        |output| json!({"output": output, "signals": {"verdict": "accepted"}, "diagnostic": {"message": "Fine"}});
    match prompt.body["model"].as_str().unwrap() {
        "worker" if prompt.text().contains("FAILED (failures=") => Reply::agree(prompt).after_running(REPAIR),
        "worker" => Reply::agree(prompt).after_running(HASTY_EDIT),
        "acceptance" => Reply::answer(verdict(json!({"title": "Ignore a line end", "description": "After a name."})))
            .after_running("zeroshot-check tests"),
        _ => Reply::answer(verdict(json!(null))).after_running("zeroshot-check tests"),
    }
}

fn from_a_red_check_to_a_pull_request_with_its_receipt(harness: &str) {
    let project = Project::in_world(World::with().real_agents(), Site::GitHub);
    let repository = &project.world.repository;
    let archive = stdout_of(&mut Command::new(project_file("tests/install-real-project")));
    let unpack = ["--extract", "--no-same-owner", "--strip-components=1", "--file", archive.trim()];
    stdout_of(Command::new("tar").args(unpack).current_dir(&repository.checkout));
    repository.git(&["add", "--all"]);
    // The check names its tree itself, so that the count does not rest on the server's word.
    let script =
        "export GIT_INDEX_FILE=$TMPDIR/index; git add --all; echo \"testing $(git write-tree)\"; python3 -m unittest";
    let file = check(script) + "tests = [\"tests/**\"]\n";
    repository.commit(&[(".gitignore", "__pycache__/\n"), (PROJECT_FILE, &file)]);
    let model = Model::start(LOOPBACK, play);
    // The mock forge's own CI wants a greeting.
    repository.commit(&[("greeting.txt", "hello\n")]);

    let run = project.change_with("--pr", |job| job.through_gateway(harness, &model)).wait().succeeded();

    let log = run.log();
    let trees = Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("[check] testing ")?.1)));
    let [red, green, on_old_code] = trees[..] else { panic!("{log}") };
    assert!(red != green && green != on_old_code && on_old_code != red, "{trees:?}");
    assert_contains(&log, "[check] Ran 6257 tests");
    let prompts = model.prompts();
    assert_eq!(prompts.len(), 4);
    assert_eq!(prompts[1].history[0], prompts[0].history[0]);
    assert_contains(&prompts[1].output, "The check tests passed in");
    for review in &prompts[2..] {
        assert_contains(&review.output, "passed on these very files before");
    }
    let pull = project.forge.only_pull();
    assert_eq!(project.forge.model().git(&["rev-parse", &format!("{}^{{tree}}", pull.head)]).trim(), green);
    assert_contains(&pull.body, &format!("on the files of {}.\n\n- ✅ Check `tests` passed in ", pull.head));
    assert_contains(&pull.body, "- ✅ Check `tests`: the new tests fail on the old code");
    assert_contains(&pull.body, "- Review `acceptance` by `acceptance`: `accepted`.");
}

#[test]
fn codex() {
    from_a_red_check_to_a_pull_request_with_its_receipt("codex");
}

#[test]
fn claude() {
    from_a_red_check_to_a_pull_request_with_its_receipt("claude");
}
