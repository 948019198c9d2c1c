//! Walks a tree depth first on several threads. Each has a stack of its own, and gives half of it
//! to a thread that has run out, so the pending nodes hang from at most one path for each thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use anyhow::anyhow;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// A smaller tree is walked in less time than threads take to start.
const VISITS_BEFORE_THREADS: usize = 100;

struct Walk<N, R> {
    /// Stacks that no thread has taken yet.
    spare: Vec<Vec<N>>,
    busy: usize,
    waiting: usize,
    results: anyhow::Result<Vec<R>>,
}

/// `visit` adds a node's results and returns its children. The results come in no fixed order.
pub fn walk_in_parallel<N: Send, R: Send>(
    threads: usize,
    root: N,
    visit: impl Fn(N, &mut Vec<R>) -> anyhow::Result<Vec<N>> + Sync,
) -> anyhow::Result<Vec<R>> {
    let (mut stack, mut found) = (vec![root], Vec::new());
    for _ in 0..VISITS_BEFORE_THREADS {
        let Some(node) = stack.pop() else {
            return Ok(found);
        };
        stack.extend(visit(node, &mut found)?);
    }

    let changed = Condvar::new();
    let walk = Mutex::new(Walk {
        spare: vec![stack],
        busy: 0,
        waiting: 0,
        results: Ok(found),
    });
    let descend = |mut stack: Vec<N>| {
        let mut found = Vec::new();
        while let Some(node) = stack.pop() {
            stack.extend(visit(node, &mut found)?);
            let mut walk = walk.lock();
            if stack.len() > 1 && walk.waiting > walk.spare.len() {
                walk.spare.push(stack.drain(..stack.len() / 2).collect());
                changed.notify_one();
            }
        }
        Ok(found)
    };
    let work = || {
        let mut walk = walk.lock();
        while walk.busy > 0 || !walk.spare.is_empty() {
            let Some(stack) = walk.spare.pop() else {
                walk.waiting += 1;
                changed.wait(&mut walk);
                walk.waiting -= 1;
                continue;
            };
            walk.busy += 1;
            let descend = || catch_unwind(AssertUnwindSafe(|| descend(stack)));
            let found = MutexGuard::unlocked(&mut walk, descend);
            walk.busy -= 1;
            match (
                found.unwrap_or_else(|_| Err(anyhow!("the search panicked"))),
                &mut walk.results,
            ) {
                (Ok(found), Ok(results)) => results.extend(found),
                (Err(error), results) => *results = Err(error),
                (Ok(_), Err(_)) => {}
            }
        }
        changed.notify_all();
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // Fewer threads do as well, only more slowly.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    walk.into_inner().results
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binary_tree(fails_at: u32) -> anyhow::Result<Vec<u32>> {
        walk_in_parallel(3, 1, |node: u32, found| {
            anyhow::ensure!(node != fails_at, "unreadable");
            found.push(node);
            Ok(Vec::from_iter(
                [2 * node, 2 * node + 1].into_iter().filter(|&it| it < 5000),
            ))
        })
    }

    #[test]
    fn every_node_is_visited_once_and_an_error_is_not_lost() {
        let mut found = binary_tree(0).unwrap();
        found.sort_unstable();
        assert_eq!(found, Vec::from_iter(1..5000));
        assert_eq!(binary_tree(4321).unwrap_err().to_string(), "unreadable");
    }
}
