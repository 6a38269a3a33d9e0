//! A `map`: how its items' writes become arrays.

use super::facts::{Facts, Known, Pending};
use super::{Exit, Walk, Write};
use crate::admission::budget::Bounded;
use crate::admission::logic::{ALWAYS, Condition};
use crate::outline::NodeId;
use crate::syntax::{Group, Selector};

impl<'a> Walk<'a> {
    pub(super) fn map(
        &mut self,
        id: NodeId,
        group: &'a Group,
        over: &Selector,
        mut facts: Facts<'a>,
    ) -> Bounded<Exit<'a>> {
        if let Some(ty) = self.read(id, &group.state, over, &facts) {
            match ty.items() {
                Some(items) => {
                    self.items.insert(id, items);
                }
                None => self.refuse(id, format_args!("it runs over {over}, which is not an array")),
            }
        }
        let mut body = self.node(self.outline[id].children[0], self.copy(&facts)?)?;
        self.items.remove(&id);
        for Write { path, ty } in &body.writes {
            if let Some(ty) = ty.filter(|_| group.promoted.contains(path)) {
                self.check_promoted_type(
                    id,
                    path,
                    ty,
                    self.types.in_scope(id, path).and_then(|found| found.ty.items()),
                )?;
            }
        }
        body.facts.assume_joins(&self.outline[id].span);
        let mut writes = Vec::new();
        for (path, element) in self.written_inside(id, &body.facts) {
            let Some(ty) = self.types.array(id, &path, element.ty) else { continue };
            writes.push(Write { path: path.clone(), ty: Some(ty) });
            if element.when == ALWAYS {
                facts.define(vec![(path, Known { ty, writer: Some(id) })]);
            } else {
                let when = self.holds_for_items(id, element.when);
                facts.pending.insert((id, path), Pending { ty, when, join: None });
            }
        }
        Ok(Exit { completes: ALWAYS, facts, writes })
    }

    /// When a condition is taken to hold for all of a map's items: none fails it, or one is known to meet it.
    /// The second is no proof, but the official client accepts it, so graphs rely on it.
    pub(super) fn holds_for_items(&mut self, map: NodeId, condition: Condition) -> Condition {
        let failure = self.logic.not(condition);
        let some_fail = self.items_meet(map, 1, failure);
        let some_meet = self.items_meet(map, 1, condition);
        self.logic.implication(some_fail, some_meet)
    }
}
