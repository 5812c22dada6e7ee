//! A flame graph with its root on top. It is laid out here, and the page's script zooms and searches.

use std::collections::BTreeMap;

use maud::{Markup, html};

use crate::report::profile::{Weight, flame_name};
use crate::report::units::{bytes, inert, number};
use crate::report::{Report, fold, words};
use crate::series::{Frame, Language, Origin};

/// Narrower frames are left out, as shares of the whole.
const LEAST_SHARE: f64 = 0.001;
const MOST_DEPTH: usize = 300;

#[derive(Default)]
struct Node {
    bytes: f64,
    class: &'static str,
    source: Option<String>,
    children: BTreeMap<String, Node>,
}

struct Cell<'a> {
    name: &'a str,
    node: &'a Node,
    start: f64,
    depth: usize,
}

fn class(frame: &Frame) -> &'static str {
    match (frame.origin, frame.language) {
        (Origin::User, _) => "own",
        (_, Language::Python) => "python",
        _ => "native",
    }
}

impl Node {
    fn child(&mut self, name: String, class: &'static str, bytes: f64) -> &mut Self {
        let child = self.children.entry(name).or_default();
        (child.bytes, child.class) = (child.bytes + bytes, class);
        child
    }

    /// The widest child comes first.
    fn lay_out<'a>(
        &'a self,
        name: &'a str,
        (start, depth): (f64, usize),
        least: f64,
        cells: &mut Vec<Cell<'a>>,
    ) {
        cells.push(Cell { name, node: self, start, depth });
        let mut children: Vec<_> = self.children.iter().filter(|(_, child)| child.bytes >= least).collect();
        children.sort_by(|a, b| b.1.bytes.total_cmp(&a.1.bytes));
        children.into_iter().fold(start, |start, (name, child)| {
            child.lay_out(name, (start, depth + 1), least, cells);
            start + child.bytes
        });
    }
}

fn tree(report: &Report, weight: Weight) -> Node {
    let mut root = Node { class: "kind", ..Node::default() };
    for stack in report.profile.iter().filter(|stack| stack.bytes(weight) > 0) {
        let bytes = stack.bytes(weight) as f64;
        root.bytes += bytes;
        let mut node = root.child(words::memory(stack.place), "kind", bytes);
        for frame in fold::telling(&stack.frames).take(MOST_DEPTH) {
            node = node.child(flame_name(frame), class(frame), bytes);
            node.source.clone_from(&frame.source);
        }
    }
    root
}

pub fn section(report: &Report) -> Markup {
    let grows = report.profile.iter().any(|stack| stack.growth_per_step > 0);
    let (root, mut cells) = (tree(report, if grows { Weight::Growth } else { Weight::InUse }), Vec::new());
    root.lay_out("all", (0.0, 0), LEAST_SHARE * root.bytes, &mut cells);
    let (title, unit) = if grows {
        ("Where it grows", format!(" a {}", report.unit()))
    } else {
        ("Where it is held", String::new())
    };
    let percent = |bytes: f64| format!("{:.4}", 100.0 * bytes / root.bytes);
    html! {
        @if root.bytes > 0.0 {
            section #flame {
                .heading {
                    h2 { (title) }
                    output .quiet {}
                    input type="search" placeholder="Search frames" aria-label="Search frames";
                }
                p .quiet {
                    @if grows { "Widths are growth, " } @else { "Widths are what was allocated since the attach and is still held, " }
                    (bytes(root.bytes)) (unit) " in all. Click a frame to zoom, and the top one to go back."
                }
                .flame style={ "--rows:" (cells.iter().map(|cell| cell.depth + 1).max().unwrap_or(0)) } {
                    @for Cell { name, node, start, depth } in &cells {
                        @let (start, width) = (percent(*start), percent(node.bytes));
                        @let source = node.source.as_deref().map_or(String::new(), |it| format!("\n{}", inert(it)));
                        button .(node.class) data-start=(start) data-width=(width) data-depth=(depth)
                            style={ "left:" (start) "%;width:" (width) "%;--row:" (depth) }
                            title={ (name) (source) "\n" (bytes(node.bytes)) (unit) ", " (number(100.0 * node.bytes / root.bytes)) "%" }
                        { (name) }
                    }
                }
            }
        }
    }
}
