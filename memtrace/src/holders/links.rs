//! Puts a trail into words: the names of types, variables and symbols, and never a value.

use super::chain::Chain;
use super::graph::{Graph, Source};
use super::python::{Label, Local, Python, Role};
use super::roots::Root;
use super::terrain::{Kind, Node};
use super::trail::{End, Trail};
use crate::series::base_name;
use crate::target::modules::module_around;

/// `torch.nn.Module` keeps some of its attributes in these dicts. The keys of all others are the job's data.
const ATTRIBUTE_DICTS: [&str; 3] = ["_buffers", "_parameters", "_modules"];
const TENSOR_PARTS: [&str; 3] = ["StorageImpl", "TensorImpl", "AutogradMeta"];
const MOST_CYCLE_TYPES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub text: String,
    pub is_name: bool,
    /// What stands for a name on which the blocks do not agree.
    pub type_name: Option<String>,
}

impl Link {
    fn plain(text: String) -> Self {
        Self { text, is_name: false, type_name: None }
    }

    fn name(text: String) -> Self {
        Self { text, is_name: true, type_name: None }
    }

    fn attribute(name: &str, owner: String) -> Self {
        Self { text: format!("`{name}` of {owner}"), is_name: true, type_name: Some(owner) }
    }

    fn local(Local { name, function, file }: &Local) -> Self {
        Self::name(format!("`{name}` in {function} ({})", base_name(file)))
    }
}

/// `__init__.py` alone says nothing.
fn module_name(file: &str) -> &str {
    base_name(file.strip_suffix("/__init__.py").unwrap_or(file))
}

/// A node, and how it holds the one before.
type Step<'a> = (&'a Node, &'a Label);

pub fn links(graph: &Graph, trail: &Trail, chain: Option<&Chain>) -> Vec<Link> {
    let labels = std::iter::once(&Label::Field).chain(trail.edges.iter().map(|edge| &edge.label));
    let mut steps: Vec<Step> = trail.nodes().map(|id| graph.node(id)).zip(labels).collect();
    // A cycle that was entered at an object's dict ends in one of that object's attributes.
    if let End::Cycle(start) = trail.end {
        steps.extend(steps.get(start + 1).copied().filter(|(_, label)| **label == Label::Namespace));
    }
    let root = trail
        .edges
        .last()
        .and_then(|edge| if let Source::Root(root) = &edge.from { Some(root) } else { None });
    let mut teller = Teller { python: graph.terrain.python, root, links: Vec::new() };
    let mut rest = &steps[..];
    if let Some(Chain { kind, length, steps: within }) = chain {
        let what = match kind {
            Kind::Python(name) | Kind::Class(name) => name.to_string(),
            Kind::Bytes(_) => "like blocks".into(),
        };
        teller.links.push(Link::plain(format!("chain of {length} {what}")));
        rest = &steps[within.end..];
    }
    // What a Python object is made of is not the user's business.
    let first_object = rest.iter().position(|(node, _)| node.object.is_some());
    // A cycle's last step comes back to an earlier node, which needs no second mention as a mere type.
    let is_repeat = matches!((&trail.end, rest.last()), (End::Cycle(_), Some((_, Label::Field))));
    teller.tell(
        rest[..rest.len() - usize::from(is_repeat)].get(first_object.unwrap_or(0)..).unwrap_or_default(),
    );
    teller.links.extend(match (&trail.end, root) {
        (End::Cycle(start), _) => Some(cycle(&steps[*start..])),
        (_, Some(Root::Local { local, .. })) => Some(Link::local(local)),
        (_, Some(Root::Global(address))) => global(graph, *address),
        (_, Some(Root::Thread(thread))) => Some(Link::name(format!("the stack of thread {thread}"))),
        _ => None,
    });
    teller.links.dedup();
    teller.links
}

/// The type of the outermost Python object of which the block is a part.
pub fn owner(graph: &Graph, trail: &Trail) -> Option<Link> {
    let nodes = trail.nodes().map(|id| graph.node(id)).skip_while(|node| node.object.is_none());
    Some(Link::plain(nodes.map_while(|node| node.object.as_ref()).last()?.class.name.to_string()))
}

fn global(graph: &Graph, address: u64) -> Option<Link> {
    let module = module_around(graph.terrain.pages.modules, address)?;
    Some(Link::name(match module.binary.variable_at(address.wrapping_sub(module.bias)) {
        Some(name) => format!("`{name}`, a global of {}", module.binary.name),
        None => format!("a global of {}", module.binary.name),
    }))
}

/// By its Python classes, where it has any.
fn cycle(members: &[Step]) -> Link {
    let named = members.iter().filter_map(|(node, _)| match &node.kind {
        Kind::Python(name) | Kind::Class(name) if node.count.is_none() => {
            Some((node.object.is_none(), &**name))
        }
        _ => None,
    });
    let mut names: Vec<(bool, &str)> = named.collect();
    names.sort_unstable();
    names.dedup();
    let has_objects = names.first().is_some_and(|(is_native, _)| !is_native);
    names.retain(|(is_native, _)| *is_native != has_objects);
    let names: Vec<&str> = names.into_iter().map(|(_, name)| name).take(MOST_CYCLE_TYPES).collect();
    Link::plain(match names.split_last() {
        None => "a reference cycle".into(),
        Some((only, [])) => format!("a reference cycle through {only}"),
        Some((last, others)) => format!("a reference cycle through {} and {last}", others.join(", ")),
    })
}

struct Teller<'a> {
    python: Option<&'a Python<'a>>,
    root: Option<&'a Root>,
    links: Vec<Link>,
}

fn role(node: &Node) -> Option<Role> {
    node.object.as_ref().map(|object| object.class.role)
}

impl Teller<'_> {
    fn tell(&mut self, mut steps: &[Step]) {
        while let [(node, _), ..] = steps {
            let (link, used) =
                self.name(steps).map_or_else(|| (self.describe(node), 1), |(link, used)| (Some(link), used));
            self.links.extend(link);
            steps = &steps[used..];
        }
    }

    fn describe(&self, node: &Node) -> Option<Link> {
        Some(Link::plain(match (&node.kind, node.count) {
            // The variable that it stands for follows.
            _ if role(node) == Some(Role::Cell) => return None,
            _ if role(node) == Some(Role::Class) => self.owner(node),
            (Kind::Class(name), _) if TENSOR_PARTS.contains(&&**name) => return None,
            (Kind::Python(name), Some(count)) => format!("{name} of {count}"),
            (Kind::Python(name) | Kind::Class(name), _) => name.to_string(),
            (Kind::Bytes(_), _) => return None,
        }))
    }

    fn owner(&self, node: &Node) -> String {
        let class =
            self.python.filter(|_| role(node) == Some(Role::Class)).and_then(|it| it.class(node.address()));
        match (class, &node.kind) {
            (Some(class), _) => format!("class {}", class.name),
            (None, Kind::Python(name) | Kind::Class(name)) => name.to_string(),
            (None, Kind::Bytes(_)) => "a block".into(),
        }
    }

    /// The attribute that the first steps make up, its owner, and how many steps that takes.
    fn attribute<'s>(&self, steps: &[Step<'s>]) -> Option<(String, &'s Node, usize)> {
        match steps {
            [(owner, Label::Attribute(name)), ..] => Some((name.to_string(), owner, 1)),
            [(_, Label::Value(key)), (owner, Label::Namespace), ..] => {
                Some((self.python?.name(*key)?, owner, 2))
            }
            _ => None,
        }
    }

    /// The name that the first steps make up, and how many they are.
    fn name(&self, steps: &[Step]) -> Option<(Link, usize)> {
        let python = self.python?;
        if let Some((name, owner, used)) = self.attribute(steps) {
            return Some((Link::attribute(&name, self.owner(owner)), used));
        }
        let function = |node: &Node, cell| python.function_names(node.object.as_ref()?, cell);
        match (steps, self.root) {
            // Up to 3.10, a generator's frame is an object of its own.
            ([(_, Label::Local(local)), (next, Label::Field), ..], _)
                if role(next) == Some(Role::Generator) =>
            {
                Some((Link::local(local), 2))
            }
            ([(_, Label::Local(local)), ..], _) => Some((Link::local(local), 1)),
            ([(_, Label::Value(key))], Some(Root::Module(file))) => {
                Some((Link::name(format!("`{}`, a global of {}", python.name(*key)?, module_name(file))), 1))
            }
            ([(_, Label::Item(cell)), (node, Label::Closure), ..], _) => {
                let (function, variable) = function(node, Some(*cell))?;
                Some((Link::name(format!("`{}` in the closure of {function}", variable?)), 2))
            }
            ([_, (node, Label::Defaults), ..], _) => {
                Some((Link::name(format!("a default argument of {}", function(node, None)?.0)), 2))
            }
            ([(_, Label::Value(key)), rest @ ..], _) => {
                let (_, owner, used) =
                    self.attribute(rest).filter(|(dict, ..)| ATTRIBUTE_DICTS.contains(&dict.as_str()))?;
                Some((Link::attribute(&python.name(*key)?, self.owner(owner)), used + 1))
            }
            _ => None,
        }
    }
}
