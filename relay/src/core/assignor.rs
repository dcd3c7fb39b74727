//! Divides partitions among the members of a cooperative group: evenly over all topics, and moving as few as it can.
//!
//! A partition is never given to one member while another may still work on it. It first goes to nobody. Its
//! owner then lets go of it, and asks for another rebalance.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What a member says about one topic that it wants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// How many partitions it has seen the topic to have.
    pub partitions: u32,
    pub owned: BTreeSet<u32>,
    /// Those that it no longer owns, and still works on.
    pub releasing: BTreeSet<u32>,
}

/// A member's claims, by topic.
pub type Claims = BTreeMap<String, Claim>;
pub type Partitions = BTreeMap<String, BTreeSet<u32>>;

/// One topic's partitions, by the place of each member that wants it. Those that a member owns come first.
type Shares = BTreeMap<usize, Vec<u32>>;

/// Returns each member's partitions, in the order of the members.
pub fn assign(members: &[Claims]) -> Vec<Partitions> {
    let mut claims = BTreeMap::<&String, BTreeMap<usize, &Claim>>::new();
    for (member, own) in members.iter().enumerate() {
        for (topic, claim) in own {
            claims.entry(topic).or_default().insert(member, claim);
        }
    }
    let mut loads = vec![0_usize; members.len()];
    let (mut topics, unowned): (Vec<Shares>, Vec<_>) =
        claims.values().map(|it| keep(it, &mut loads)).unzip();
    for (shares, unowned) in topics.iter_mut().zip(unowned) {
        for partition in unowned {
            if let Some((&member, share)) =
                shares.iter_mut().min_by_key(|(at, share)| (loads[**at], share.len()))
            {
                share.push(partition);
                loads[member] += 1;
            }
        }
    }
    while let Some((topic, from, to)) = next_move(&topics, &loads) {
        let moved = topics[topic].get_mut(&from).and_then(Vec::pop);
        topics[topic].entry(to).or_default().extend(moved);
        (loads[from], loads[to]) = (loads[from] - 1, loads[to] + 1);
    }

    let mut assigned = vec![Partitions::new(); members.len()];
    for ((topic, claims), shares) in claims.into_iter().zip(topics) {
        for (member, share) in shares {
            let is_free = |at: &u32| {
                claims.iter().all(|(&other, it)| {
                    other == member || !it.owned.contains(at) && !it.releasing.contains(at)
                })
            };
            let given =
                share.into_iter().filter(|at| claims[&member].owned.contains(at) || is_free(at));
            assigned[member].insert(topic.clone(), given.collect());
        }
    }
    assigned
}

/// Leaves each partition of a topic with its owner, and returns the others.
fn keep(claims: &BTreeMap<usize, &Claim>, loads: &mut [usize]) -> (Shares, BTreeSet<u32>) {
    let mut unowned: BTreeSet<_> =
        (0..claims.values().map(|it| it.partitions).max().unwrap_or(0)).collect();
    let share = |(&member, claim): (&usize, &&Claim)| {
        let kept: Vec<_> = claim.owned.iter().copied().filter(|at| unowned.remove(at)).collect();
        loads[member] += kept.len();
        (member, kept)
    };
    (claims.iter().map(share).collect(), unowned)
}

/// A topic in which the busiest member that can should give a partition to the idlest. Among equals, it is the
/// topic that they have least evenly, since a topic's partitions tend to be equally busy.
fn next_move(topics: &[Shares], loads: &[usize]) -> Option<(usize, usize, usize)> {
    let moves = topics.iter().enumerate().filter_map(|(topic, shares)| {
        let weigh = |(&member, share): (&usize, &Vec<u32>)| (loads[member], share.len(), member);
        let (most, has, from) = shares.iter().filter(|(_, it)| !it.is_empty()).map(weigh).max()?;
        let (least, gets, to) = shares.iter().map(weigh).min()?;
        (most > least + 1)
            .then_some(((most, Reverse(least), has.saturating_sub(gets)), (topic, from, to)))
    });
    moves.max().map(|(_, found)| found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owned(member: &Claims) -> BTreeSet<(String, u32)> {
        member
            .iter()
            .flat_map(|(topic, it)| it.owned.iter().map(|&at| (topic.clone(), at)))
            .collect()
    }

    /// Rebalances until nothing changes. Members take a random number of rounds to let go of a partition.
    fn settle(members: &mut [Claims], rng: &mut fastrand::Rng) {
        for _ in 0..100 {
            let before = members.to_vec();
            for (member, given) in members.iter_mut().zip(assign(&before)) {
                for (topic, claim) in member {
                    let held = &claim.owned | &claim.releasing;
                    claim.owned.clone_from(&given[topic]);
                    claim.releasing = &held - &claim.owned;
                }
            }
            let held: Vec<_> = members
                .iter()
                .flatten()
                .flat_map(|(topic, it)| {
                    it.owned.iter().chain(&it.releasing).map(move |at| (topic, at))
                })
                .collect();
            assert_eq!(
                held.iter().collect::<BTreeSet<_>>().len(),
                held.len(),
                "two members work on one partition"
            );
            if members == before && members.iter().flatten().all(|(_, it)| it.releasing.is_empty())
            {
                return;
            }
            members.iter_mut().flatten().for_each(|(_, it)| it.releasing.retain(|_| rng.bool()));
        }
        panic!("the group never settles");
    }

    #[test]
    fn shares_are_even_and_only_that_of_a_member_that_joins_or_leaves_moves() {
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let claim = |topic: u32| {
                (topic.to_string(), Claim { partitions: rng.u32(1..5), ..Claim::default() })
            };
            let new: Claims = (0..=u32::try_from(seed % 9).unwrap()).map(claim).collect();
            let total: usize = new.values().map(|it| it.partitions as usize).sum();
            let mut members = Vec::new();
            for _ in 0..10 {
                let joins = members.len() < 2 || rng.bool();
                if !joins {
                    members.remove(rng.usize(..members.len()));
                }
                let before: Vec<_> = members.iter().map(owned).collect();
                members.extend(joins.then(|| new.clone()));
                settle(&mut members, rng);
                let (after, even): (Vec<_>, _) =
                    (members.iter().map(owned).collect(), total / members.len());
                assert_eq!(after.iter().map(BTreeSet::len).sum::<usize>(), total, "seed {seed}");
                assert!(
                    after.iter().all(|it| (even..=even + 1).contains(&it.len())),
                    "seed {seed}"
                );
                let stays = |(before, after): (&BTreeSet<_>, _)| {
                    if joins { before.is_superset(after) } else { before.is_subset(after) }
                };
                assert!(before.iter().zip(&after).all(stays), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_member_gets_only_topics_that_it_wants() {
        let wants = |topics: &[&str]| {
            topics
                .iter()
                .map(|&it| (it.to_owned(), Claim { partitions: 2, ..Claim::default() }))
                .collect()
        };
        let mut members: [Claims; 2] = [wants(&["a", "b", "c"]), wants(&["a"])];
        settle(&mut members, &mut fastrand::Rng::with_seed(0));
        assert_eq!(members.each_ref().map(|it| owned(it).len()), [4, 2]);
    }

    #[test]
    fn a_group_settles_whatever_its_members_want_and_leaves_no_partition_out() {
        for seed in 0..300 {
            let (rng, mut members) = (&mut fastrand::Rng::with_seed(seed), Vec::<Claims>::new());
            for _ in 0..5 {
                let wanted = (1..7).filter(|_| rng.bool());
                members.push(
                    wanted
                        .map(|it| (it.to_string(), Claim { partitions: it, ..Claim::default() }))
                        .collect(),
                );
                settle(&mut members, rng);
                let topics: BTreeMap<_, _> = members
                    .iter()
                    .flatten()
                    .map(|(topic, it)| (topic, it.partitions as usize))
                    .collect();
                assert_eq!(
                    members.iter().flat_map(owned).count(),
                    topics.values().sum::<usize>(),
                    "seed {seed}"
                );
            }
        }
    }
}
