//! A lost reply, a crash or a resume makes nothing twice on a forge.

use nix::sys::signal::Signal;

use testkit::forge::model::{FIRST_PULL, ISSUE, Place, WRITER};
use testkit::forge::project::Project;
use testkit::forge::{Fault, Site, Step, on_both_forges};
use testkit::run::Run;
use testkit::wait::wait_until;
use testkit::{Gate, assert_contains};

on_both_forges![
    lost_replies_make_one_pull_request_one_comment_and_one_merge,
    a_kill_at_each_step_makes_nothing_twice,
    feedback_costs_a_round_until_it_has_been_handled,
];

fn lost_replies_make_one_pull_request_one_comment_and_one_merge(site: Site) {
    let project = Project::on(site);
    for step in [Step::Create, Step::Comment, Step::Merge] {
        project.forge.inject_fault(step, Fault::LoseReply);
    }
    // The search does not show the new pull request at first, so a second try is told that it exists.
    project.forge.model().stale_searches = 1;

    project.assert_merged(&project.change("--ship"));

    assert_eq!(project.forge.model().comments_on(ISSUE).len(), 1);
}

fn a_kill_at_each_step_makes_nothing_twice(site: Site) {
    let mut project = Project::on(site);
    let steps = [Step::Push, Step::Create, Step::Comment, Step::Merge];
    let withheld = steps.map(|step| (step, project.forge.withhold(step)));
    let mut run = project.change("--ship");

    for (step, _answer) in withheld {
        project.forge.wait_until(&format!("the step {step:?}"), |exchange| exchange.step == step);
        run = kill_and_resume(&mut project, &run);
    }

    project.assert_merged(&run);
    assert_eq!(steps.map(|step| project.forge.count(step)), [1; 4]);
    assert_eq!(project.repairs(), []);
}

fn feedback_costs_a_round_until_it_has_been_handled(site: Site) {
    let (mut project, gate) = (Project::on(site), Gate::closed());
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    let first_head = project.waiting(&run).head;

    project.work_once(&gate);
    project.forge.model().comment(FIRST_PULL, Place::Conversation, WRITER, "Be polite");
    gate.wait_for_arrivals(1);
    let run = kill_and_resume(&mut project, &run);
    wait_until("the unfinished repair to begin again", || project.repairs().len() == 2);
    project.forge.wait_for_pull("the repair", |pull| pull.head != first_head);
    project.waiting(&run);
    let run = project.resume(&run.force_stop().failed_with("force_stopped"));
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;

    project.assert_merged(&run);
    let repairs = project.repairs();
    assert_eq!(repairs.len(), 2);
    assert_contains(&repairs[1].1, "Be polite");
}

fn kill_and_resume(project: &mut Project, run: &Run) -> Run {
    project.world.restart(Signal::SIGKILL);
    project.resume(&run.wait().failed_with("runtime_lost"))
}
