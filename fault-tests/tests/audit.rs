//! The comparisons behind `verify`, on logs in memory. The seeds are fixed.
#![allow(clippy::unwrap_used)]

use std::cell::Cell;
use std::collections::BTreeMap;

use booblik_relay::core::error::Result;
use booblik_relay::core::position::Bounds;
use booblik_relay::verify::by_content::by_content;
use booblik_relay::verify::by_provenance::by_provenance;
use booblik_relay::verify::findings::{Audit, Finding, MAX_RANGES, Scope};
use booblik_relay::verify::scan::{Ranges, Scan, Scanned, Side};
use futures_util::FutureExt;

/// Each destination partition holds the places of source records, of which it has lost the first few.
struct World {
    ends: Vec<u64>,
    destination: Vec<(usize, Vec<(u32, u64)>)>,
    /// One record in this many has the same payload.
    heartbeat: u64,
    reads: Cell<usize>,
}

impl Scan for World {
    async fn scan(
        &self,
        side: Side,
        ranges: &Ranges,
        visit: &mut dyn FnMut(u32, u64, Scanned),
    ) -> Result<()> {
        for (&partition, offsets) in ranges {
            for offset in offsets.clone() {
                let place = match side {
                    Side::Source => (partition, offset),
                    Side::Destination => {
                        self.destination[partition as usize].1[usize::try_from(offset).unwrap()]
                    }
                };
                self.reads.update(|reads| reads + usize::from(side == Side::Destination));
                visit(
                    partition,
                    offset,
                    Scanned::Record {
                        hash: if (place.1 + 1) % self.heartbeat == 0 {
                            u64::MAX
                        } else {
                            u64::from(place.0) << 32 | place.1
                        },
                        origin: Some(place),
                    },
                );
            }
        }
        Ok(())
    }
}

impl World {
    fn new(ends: &[u64], destination: Vec<(usize, Vec<(u32, u64)>)>) -> Self {
        Self { ends: ends.to_vec(), destination, heartbeat: u64::MAX, reads: Cell::new(0) }
    }

    fn scope(&self, is_mirrored: bool) -> Scope {
        let log = |(start, records): &(usize, Vec<_>)| Bounds {
            start: *start as u64,
            end: records.len() as u64,
        };
        Scope {
            source: (0..).zip(self.ends.iter().map(|&end| Bounds { start: 0, end })).collect(),
            destination: (0..).zip(self.destination.iter().map(log)).collect(),
            positions: (0..).zip(self.ends.iter().copied()).collect(),
            is_mirrored,
            ..Scope::default()
        }
    }

    /// By content, and by provenance in one slice and in many.
    fn audits(&self, is_mirrored: bool) -> [Audit; 3] {
        let scope = self.scope(is_mirrored);
        let exact = |slice| by_provenance(&scope, self, slice).now_or_never();
        [by_content(&scope, self).now_or_never(), exact(1 << 20), exact(7)]
            .map(|it| it.unwrap().unwrap())
    }
}

fn offsets(audit: &Audit, partition: u32, finding: Finding) -> Vec<u64> {
    let found = audit.partitions.get(&partition).and_then(|it| it.findings.get(&finding));
    found.into_iter().flat_map(|it| &it.ranges).flat_map(|&(first, last)| first..=last).collect()
}

fn run(partition: u32, offsets: std::ops::Range<u64>) -> Vec<(u32, u64)> {
    offsets.map(|offset| (partition, offset)).collect()
}

#[test]
fn every_method_agrees_with_counting() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ends = [rng.u64(0..60), rng.u64(0..5), rng.u64(0..60)];
        let mut places = |count| (0..count).map(|_| (rng.u32(0..4), rng.u64(0..50))).collect();
        let world = World::new(&ends, vec![(0, places(150)), (0, places(30))]);
        let mut counts = BTreeMap::<_, u64>::new();
        world
            .destination
            .iter()
            .flat_map(|it| &it.1)
            .for_each(|&it| *counts.entry(it).or_default() += 1);
        for audit in world.audits(false) {
            let mut genuine = 0;
            for (partition, end) in (0..).zip(ends) {
                let (there, missing): (Vec<_>, Vec<_>) =
                    (0..end).partition(|&at| counts.contains_key(&(partition, at)));
                let copies: u64 = there.iter().map(|&at| counts[&(partition, at)]).sum();
                let found = audit
                    .partitions
                    .get(&partition)
                    .map_or((0, 0), |it| (it.arrived, it.duplicates));
                assert_eq!(offsets(&audit, partition, Finding::Missing), missing, "{seed}");
                assert_eq!(found, (there.len() as u64, copies - there.len() as u64), "{seed}");
                genuine += copies;
            }
            assert_eq!(audit.foreign, 180 - genuine, "{seed}");
        }
    }
}

#[test]
fn many_slices_read_an_orderly_destination_about_twice() {
    let world = World::new(&[1000, 500], vec![(0, run(0, 0..1000)), (0, run(1, 0..500))]);
    by_provenance(&world.scope(true), &world, 30).now_or_never().unwrap().unwrap();
    assert_eq!(world.reads.get(), 2 * 1500 - 30);
}

#[test]
fn the_destinations_retention_excuses_only_what_it_can_have_taken() {
    let spread = |start| {
        vec![
            (start, [run(0, 0..4), run(0, 8..10)].concat()),
            (0, [run(0, 4..7), run(0, 11..12)].concat()),
        ]
    };
    for (is_mirrored, destination, excused, missing) in [
        (false, spread(0), &[][..], &[7, 10][..]),
        (false, spread(3), &[0, 1, 2], &[7, 10]),
        // Five are absent before offset 8, and it has taken only four.
        (false, spread(4), &[], &[0, 1, 2, 3, 7, 10]),
        (
            false,
            vec![(10, run(0, 0..10)), (0, run(0, 10..12))],
            &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
            &[],
        ),
        (true, vec![(0, run(0, 2..12)), (5, run(1, 0..5))], &[], &[0, 1]),
    ] {
        for audit in World::new(&[12], destination).audits(is_mirrored) {
            assert_eq!(offsets(&audit, 0, Finding::PastDestinationRetention), excused);
            assert_eq!(offsets(&audit, 0, Finding::Missing), missing);
        }
    }
}

#[test]
fn the_list_of_ranges_is_bounded_and_the_count_is_not() {
    for audit in
        World::new(&[6000], vec![(0, (0..3000).map(|at| (0, 2 * at)).collect())]).audits(false)
    {
        let listed = offsets(&audit, 0, Finding::Missing).len();
        assert_eq!((audit.total(Finding::Missing), listed), (3000, MAX_RANGES));
    }
}

#[test]
fn a_repeated_payload_does_not_make_an_expired_prefix_a_loss_nor_hide_one() {
    for lost in [None, Some(71), Some(99)] {
        let mut records = run(0, 0..100);
        records.retain(|&(_, offset)| Some(offset) != lost);
        for audit in
            (World { heartbeat: 10, ..World::new(&[100], vec![(45, records)]) }).audits(true)
        {
            assert_eq!(
                offsets(&audit, 0, Finding::PastDestinationRetention),
                (0..45).collect::<Vec<_>>()
            );
            assert_eq!(offsets(&audit, 0, Finding::Missing), Vec::from_iter(lost));
        }
    }
}

#[test]
fn a_trimmed_partition_with_nothing_to_compare_leaves_an_absent_record_uncertain() {
    let world = World::new(&[12], vec![(50, run(1, 0..50)), (0, run(0, 0..10))]);
    for audit in world.audits(false) {
        assert_eq!(offsets(&audit, 0, Finding::Uncertain), [10, 11]);
    }
}

#[test]
fn without_an_older_record_to_compare_with_a_loss_does_not_pass_for_retention() {
    for audit in World::new(&[3], vec![(50, run(1, 0..60))]).audits(false) {
        assert_eq!(offsets(&audit, 0, Finding::Uncertain), [0, 1, 2]);
    }
    let world = World::new(&[30], vec![(5, [run(0, 0..20), run(0, 22..30)].concat())]);
    let mut scope = Scope { unanchored: [0].into(), ..world.scope(true) };
    scope.source.insert(0, Bounds { start: 20, end: 30 });
    let audit = by_content(&scope, &world).now_or_never().unwrap().unwrap();
    assert_eq!(offsets(&audit, 0, Finding::Uncertain), [20, 21]);
}
