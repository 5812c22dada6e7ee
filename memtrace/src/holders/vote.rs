//! Keeps what most of a leak's blocks agree on. One trail may follow a stale pointer; many do not follow the same.

use super::links::Link;
use super::roots::Root;
use super::trail::End;
use crate::series::{Hold, HoldEnd};

const MOST_LINKS: usize = 12;

/// What one block's trail says.
#[derive(Clone, Debug)]
pub struct Ballot {
    pub links: Vec<Link>,
    pub end: End,
    pub chain_length: Option<usize>,
    /// It counts only if the last scan gave the same number, since what it rests on may be moving.
    pub fingerprint: Option<u64>,
    /// One of its pointers leads into the middle of a block.
    pub is_doubtful: bool,
}

impl Ballot {
    /// The names on a trail that ends nowhere are those of blocks that may be lost themselves.
    fn names(&self) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(|link| link.is_name && matches!(self.end, End::Root(_)))
    }

    pub fn ends_in_a_stack(&self) -> bool {
        matches!(self.end, End::Root(Root::Thread(_)))
    }
}

pub fn count(ballots: &[Ballot]) -> Hold {
    let finished = ballots.iter().filter(|it| it.end != End::Unfinished).count();
    let is_alone = matches!(ballots, [only] if !only.is_doubtful && !only.ends_in_a_stack());
    let wins = |votes: usize| votes * 2 > finished && (votes >= 2 || is_alone);
    let among =
        |test: &dyn Fn(&Ballot) -> bool| -> Vec<&Ballot> { ballots.iter().filter(|it| test(it)).collect() };
    let hold = |end, agreeing: &[&Ballot], links: Vec<String>, told: Option<&Ballot>| Hold {
        end,
        links: shorten(links),
        chain_length: told.and_then(|it| it.chain_length).map(|length| length as u64),
        blocks_followed: ballots.len(),
        blocks_agreeing: agreeing.len(),
    };
    let texts = |links: &[Link]| links.iter().map(|link| link.text.clone()).collect::<Vec<_>>();

    let with_name = |name: &Link| among(&|it| it.names().any(|other| other == name));
    let agreed = |link: &Link| link.is_name && wins(with_name(link).len());
    let named = among(&|it| it.names().any(agreed));
    let is_chain = named.iter().filter(|it| it.chain_length.is_some()).count() * 3 >= named.len();
    let fit =
        |it: &Ballot| (it.chain_length.is_some() == is_chain, it.names().filter(|it| agreed(it)).count());
    if let Some(told) = most_typical(&named, fit) {
        let last = told.links.iter().rposition(agreed).unwrap_or(0);
        let links = told.links[..=last].iter().filter_map(|link| {
            if link.is_name && !agreed(link) { link.type_name.clone() } else { Some(link.text.clone()) }
        });
        return hold(HoldEnd::Name, &with_name(&told.links[last]), links.collect(), Some(told));
    }
    let cycles = among(&|it| matches!(it.end, End::Cycle(_)));
    if let Some(told) = most_typical(&cycles, |_| ()).filter(|_| wins(cycles.len())) {
        return hold(HoldEnd::Cycle, &cycles, texts(&told.links), None);
    }
    let lost = among(&|it| matches!(it.end, End::Nothing));
    if let Some(told) = most_typical(&lost, |_| ()).filter(|_| wins(lost.len())) {
        return hold(HoldEnd::Nothing, &lost, texts(&told.links), None);
    }
    // An allocator's own lists are chains too.
    let chains = among(&|it| it.chain_length.is_some() && it.end != End::Root(Root::Runtime));
    match most_typical(&chains, |_| ()).filter(|_| chains.len() * 2 > ballots.len().max(2)) {
        Some(told) => hold(HoldEnd::Unknown, &chains, texts(&told.links[..1]), Some(told)),
        None => hold(HoldEnd::Unknown, &[], Vec::new(), None),
    }
}

/// Of the fittest: the longest chain, or else the one whose links most others have too.
fn most_typical<'a, F: Ord>(ballots: &[&'a Ballot], fit: impl Fn(&Ballot) -> F) -> Option<&'a Ballot> {
    let twins = |ballot: &Ballot| ballots.iter().filter(|other| other.links == ballot.links).count();
    ballots.iter().rev().copied().max_by_key(|it| (fit(it), it.chain_length, twins(it)))
}

fn shorten(mut links: Vec<String>) -> Vec<String> {
    links.dedup();
    if links.len() > MOST_LINKS {
        links.splice(MOST_LINKS - 4..links.len() - 3, ["…".to_owned()]);
    }
    links
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Names are those with a backtick.
    fn ballots(count: usize, end: End, texts: &[&str]) -> Vec<Ballot> {
        let link = |text: &&str| Link {
            text: text.to_string(),
            is_name: text.contains('`'),
            type_name: text.split_once("` of ").map(|(_, owner)| owner.into()),
        };
        vec![
            Ballot {
                links: texts.iter().map(link).collect(),
                end,
                chain_length: None,
                fingerprint: None,
                is_doubtful: false
            };
            count
        ]
    }

    fn held(count: usize, texts: &[&str]) -> Vec<Ballot> {
        ballots(count, End::Root(Root::Class), texts)
    }

    fn outcome(groups: &[Vec<Ballot>]) -> (HoldEnd, String) {
        let hold = count(&groups.concat());
        (hold.end, hold.links.join(" < "))
    }

    #[test]
    fn a_few_stray_trails_change_nothing() {
        let strays = [held(2, &["Tensor", "`batch` in step"]), ballots(1, End::Nothing, &[])];
        let most =
            [held(5, &["Tensor", "list of 9", "`kept` in main"]), held(2, &["list of 9", "`kept` in main"])];
        assert_eq!(
            outcome(&[strays, most].concat()),
            (HoldEnd::Name, "Tensor < list of 9 < `kept` in main".into())
        );
    }

    #[test]
    fn only_the_names_that_most_share_are_told() {
        let of_layer = |layer| held(3, &["`mean` of Norm", layer, "`net` in main"]);
        let layers = ["`a` of Net", "`b` of Net", "`c` of Net"].map(of_layer);
        assert_eq!(outcome(&layers).1, "`mean` of Norm < Net < `net` in main");
        assert_eq!(
            outcome(&["`x` in f", "`y` in f"].map(|root| held(3, &["`rows` of Log", root]))).1,
            "`rows` of Log"
        );
    }

    #[test]
    fn weak_evidence_names_nothing() {
        let stack = ballots(1, End::Root(Root::Thread(7)), &["the `stack`"]);
        for groups in [
            vec![held(4, &["`x` in f"]), held(4, &["`y` in f"])],
            vec![held(2, &["`x` in f"]), ballots(9, End::Unsure, &[])],
            vec![held(1, &["`x` in f"]), ballots(9, End::Unfinished, &[])],
            vec![ballots(9, End::Unsure, &["`x` of Lost"])],
            vec![stack],
            vec![],
        ] {
            assert_eq!(outcome(&groups), (HoldEnd::Unknown, String::new()));
        }
    }
}
