//! What a new policy allows of PostgreSQL sessions. Databases are listed by name, so each is tried.

use std::collections::BTreeSet;

use super::{DiffSearch, Example, ExampleVerdict, PolicyChange};
use crate::common::Host;
use crate::policy::analysis::outcome::PolicyOutcome;
use crate::policy::analysis::{BudgetExhausted, StepBudget};
use crate::policy::decide::CallerPolicy;
use crate::protocols::postgres::DatabaseTarget;

impl DiffSearch<'_> {
    /// `views` are the role's, under the old and the new policy.
    pub(super) fn compare_databases(
        &mut self,
        role: &str,
        views: [Option<CallerPolicy>; 2],
        host: &Host,
        budget: &mut StepBudget,
    ) -> Result<(), BudgetExhausted> {
        let [_, new_view] = views;
        let mut listed = BTreeSet::new();
        for entry in new_view
            .into_iter()
            .flat_map(|view| view.host_entries(host))
        {
            let names = (entry.services.first.postgres.iter()).flat_map(|it| &it.databases);
            listed.extend(names.map(|name| (entry.pattern.port, name)));
        }
        for (port, name) in listed {
            budget.spend(200)?;
            let target = DatabaseTarget::new(host.clone(), port, name);
            let [old_view, _] = views;
            if self.pair.only_refusals
                && old_view.is_some_and(|it| it.allow_database(&target).is_ok())
            {
                continue;
            }
            let [old, new] = views.map(|view| PolicyOutcome::of_database(view, &target));
            for reason in self.pair.of_request(&old, &new) {
                let role = self.pair.new.role(role);
                let mut params = self.params.clone();
                params.retain(|name, _| role.is_some_and(|role| role.params.contains(name)));
                self.changes.push(PolicyChange {
                    certain: reason.is_sure,
                    reason: reason.text.to_owned(),
                    role: role.map(|role| role.name.to_string()),
                    example: Some(Example {
                        method: "CONNECT".to_owned(),
                        url: target.to_string(),
                        params,
                        confirmed: true,
                        old: ExampleVerdict::of(&old),
                        new: ExampleVerdict::of(&new),
                    }),
                });
            }
        }
        Ok(())
    }
}
