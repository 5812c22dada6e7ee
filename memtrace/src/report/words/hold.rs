//! What keeps a leak alive, in words.

use crate::series::{Hold, HoldEnd};

pub fn sentence(hold: &Hold) -> String {
    let Hold { links, blocks_agreeing: agreeing, blocks_followed: followed, .. } = hold;
    let (chain, votes) = (links.join(" < "), format!("{agreeing} of {followed} followed"));
    match (hold.end, links.first()) {
        (HoldEnd::Name | HoldEnd::Cycle, _) => format!("Its blocks are held by {chain}."),
        (HoldEnd::Nothing, Some(object)) => {
            format!(
                "Nothing points to the {object} that has its blocks ({votes}): a reference count was lost in native code."
            )
        }
        (HoldEnd::Nothing, None) => format!("Nothing points to its blocks ({votes}): a free is missing."),
        (HoldEnd::Unknown, Some(_)) => format!("Its blocks are held by a {chain}, whose head was not found."),
        (HoldEnd::Unknown, None) => {
            "No holder is named: the pointers to its blocks do not agree on one.".into()
        }
        (HoldEnd::OutOfTime, _) => {
            "No holder is named: the search ran out of time. Attach with a longer --holder-time.".into()
        }
    }
}
