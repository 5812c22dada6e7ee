//! Which words belong to an object and hold a reference. The spare room of a container keeps stale pointers.

use std::ops::Range;
use std::rc::Rc;

use super::{Local, Object, Python, Role};

/// A module's dict begins with `__name__`, and one of these follows soon.
const MODULE_MARKS: [&str; 2] = ["__spec__", "__builtins__"];
const MODULE_KEYS: u64 = 12;
const MOST_SHARED_KEYS: u64 = 30;

/// How a block holds a pointer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Label {
    /// In a native block, or in a field of an object of which nothing more is known.
    Field,
    Item(u64),
    /// In a dict, under the key at this address.
    Value(u64),
    /// An object's `__dict__`.
    Namespace,
    Attribute(Rc<str>),
    Closure,
    Defaults,
    /// Of a frame that is not running.
    Local(Rc<Local>),
}

/// What the words of a [`Run`] are.
#[derive(Clone, Copy)]
enum Meaning {
    Items,
    /// Rows of a dict, each ending in a key and a value.
    Entries {
        bytes: u64,
    },
    /// Values whose keys are those rows of other entries.
    Values {
        keys: u64,
        are_attributes: bool,
    },
    /// A key and its hash.
    SetEntries,
}

struct Run {
    words: Range<u64>,
    meaning: Meaning,
}

struct Entries {
    start: u64,
    count: u64,
    bytes: u64,
}

impl Entries {
    fn key(&self, index: u64) -> u64 {
        self.start.wrapping_add((index + 1).wrapping_mul(self.bytes)).wrapping_sub(16)
    }
}

fn run(start: u64, bytes: u64, meaning: Meaning) -> Run {
    Run { words: start..start.saturating_add(bytes), meaning }
}

impl Python<'_> {
    /// `None` if `slot` holds no reference of the object's.
    pub fn label(&self, object: &Object, slot: u64) -> Option<Label> {
        if let Some(run) = self.run_around(object, slot) {
            return self.label_in(&run, slot);
        }
        let (class, layout, offset) =
            (&object.class, &self.anatomy.layout.objects, slot.wrapping_sub(object.address));
        if class.weak_list_offset == Some(offset) {
            return None;
        } else if let Some((_, name)) = class.members.iter().find(|(at, _)| *at == offset) {
            return Some(Label::Attribute(name.clone()));
        }
        Some(match class.role {
            _ if class.dict_offset == Some(offset.cast_signed()) => Label::Namespace,
            _ if class.has_managed_dict && offset.cast_signed() == -32 && self.anatomy.layout.minor == 11 => {
                Label::Field
            }
            _ if !self.fields(object).iter().any(|words| words.contains(&slot)) => return None,
            Role::Class if offset == layout.type_dict => Label::Namespace,
            Role::Function if offset == layout.function_closure => Label::Closure,
            Role::Function
                if [layout.function_defaults, layout.function_keyword_defaults].contains(&offset) =>
            {
                Label::Defaults
            }
            Role::Frame | Role::Generator if let Some(local) = self.resting_local(object, slot) => {
                Label::Local(local)
            }
            _ => Label::Field,
        })
    }

    /// The words that may hold references.
    pub fn words(&self, object: &Object) -> Vec<Range<u64>> {
        let managed = object.class.has_managed_dict.then(|| object.address - 32..object.address - 16);
        let runs = self.runs(object, &(0..u64::MAX)).into_iter().map(|run| run.words);
        runs.chain(managed).chain(self.fields(object)).collect()
    }

    /// Whether a block holds its items, keys or values.
    pub fn owns(&self, object: &Object, block: &Range<u64>) -> bool {
        self.runs(object, block).iter().any(|run| block.contains(&run.words.start))
    }

    pub fn is_among_items(&self, object: &Object, slot: u64) -> bool {
        self.run_around(object, slot).is_some()
    }

    /// Whether the words before `slot` look like those of a container.
    pub fn has_objects_before(&self, slot: u64) -> bool {
        self.objects_in_eight_words(slot.wrapping_sub(56)) >= 2
    }

    /// Whether a block looks like a container's items. A dict's begin with their index, and each has a hash.
    pub fn is_array_of_objects(&self, block: &Range<u64>) -> bool {
        let bytes = block.end - block.start;
        [0, bytes / 3, bytes / 2].into_iter().any(|at| self.objects_in_eight_words(block.start + at) >= 5)
    }

    fn objects_in_eight_words(&self, start: u64) -> usize {
        let words = (0..8).filter_map(|index| self.pages.pointer(start, index * 8));
        words.filter(|word| self.class_of(*word).is_some()).count()
    }

    fn fields(&self, object: &Object) -> Vec<Range<u64>> {
        let class = &object.class;
        let bytes = match class.role {
            Role::Value | Role::Tuple | Role::WeakReference => return Vec::new(),
            Role::Frame | Role::Generator => return self.frame_words(object),
            // A set that has outgrown its own table leaves it as it was.
            Role::Set => self.anatomy.layout.objects.set_table + 8,
            _ => class.bytes.saturating_add(class.item_bytes.saturating_mul(self.length(object.address))),
        };
        std::iter::once(object.address + 16..object.end.min(object.address.saturating_add(bytes))).collect()
    }

    /// How many items a container has.
    pub fn count(&self, object: &Object) -> Option<u64> {
        let layout = &self.anatomy.layout.objects;
        match object.class.role {
            Role::List | Role::Tuple | Role::Deque => Some(self.length(object.address)),
            Role::Dict => self.pages.word(object.address + layout.dict_used),
            Role::Set => self.pages.word(object.address + layout.set_used),
            _ => None,
        }
    }

    fn run_around(&self, object: &Object, slot: u64) -> Option<Run> {
        self.runs(object, &(slot..slot.saturating_add(1))).into_iter().find(|run| run.words.contains(&slot))
    }

    /// At least those that have words among `addresses`.
    fn runs(&self, object: &Object, addresses: &Range<u64>) -> Vec<Run> {
        let (layout, address) = (&self.anatomy.layout.objects, object.address);
        let (field, length) = (|offset| self.pages.pointer(address, offset), self.length(address));
        let own = match object.class.role {
            Role::List => field(layout.list_items).map(|items| run(items, length * 8, Meaning::Items)),
            Role::Tuple => Some(run(address + layout.tuple_items, length * 8, Meaning::Items)),
            Role::Set => (field(layout.set_table).zip(field(layout.set_mask))).map(|(table, mask)| {
                run(table, mask.saturating_add(1).saturating_mul(16), Meaning::SetEntries)
            }),
            Role::Dict => {
                field(layout.dict_keys).and_then(|keys| self.dict_run(keys, field(layout.dict_values)))
            }
            _ => None,
        };
        let of_deque = (object.class.role == Role::Deque).then(|| self.deque_items(address, addresses));
        let of_deque = of_deque.into_iter().flatten().map(|words| Run { words, meaning: Meaning::Items });
        own.into_iter().chain(of_deque).chain(self.attribute_run(object)).collect()
    }

    fn dict_run(&self, keys: u64, values: Option<u64>) -> Option<Run> {
        let Entries { start, count, bytes } = self.entries(keys)?;
        Some(match values.map(|values| values.wrapping_add(self.anatomy.layout.objects.values_items)) {
            Some(values) => run(values, count * 8, Meaning::Values { keys, are_attributes: false }),
            None => run(start, count * bytes, Meaning::Entries { bytes }),
        })
    }

    /// From 3.11 on, an instance has no dict until somebody asks for it.
    fn attribute_run(&self, object: &Object) -> Option<Run> {
        let (keys, layout) = (object.class.shared_keys?, &self.anatomy.layout);
        let values = match layout.minor {
            11 => self.pages.pointer(object.address - 32, 0)?,
            12 => self.pages.word(object.address - 24).filter(|tagged| tagged & 1 == 1)?.checked_add(1)?,
            _ => {
                // They are no longer valid once a dict has taken them over.
                let is_valid = |values: &u64| self.pages.bytes(values + 3, 1) == [1];
                object
                    .class
                    .has_inline_values
                    .then_some(object.address + object.class.bytes)
                    .filter(is_valid)?
            }
        };
        let count = self.entries(keys)?.count.min(MOST_SHARED_KEYS);
        // An instance that is older than a key has no room for its value.
        let end = if layout.minor >= 13 { object.end } else { u64::MAX };
        let start = values.wrapping_add(layout.objects.values_items);
        Some(run(
            start,
            (count * 8).min(end.saturating_sub(start)),
            Meaning::Values { keys, are_attributes: true },
        ))
    }

    fn entries(&self, keys: u64) -> Option<Entries> {
        let layout = &self.anatomy.layout;
        let (count, second) = (
            self.pages.word(keys.wrapping_add(layout.objects.keys_count))?,
            self.pages.word(keys.wrapping_add(8))?,
        );
        let (index_bytes, bytes) = match (layout.minor, second.to_le_bytes()) {
            (..=10, _) => (
                second.checked_mul(
                    1 << [0xff, 0xffff, 0xffff_ffff].iter().filter(|most| second > **most).count(),
                )?,
                24,
            ),
            // Entries whose keys are all strings have no hash.
            (_, [_, log2_bytes, kind, ..]) => {
                (1u64.checked_shl(log2_bytes.into())?, if kind == 0 { 24 } else { 16 })
            }
        };
        let start = keys.checked_add(layout.objects.keys_indices)?.checked_add(index_bytes)?;
        (count >> 40 == 0).then_some(Entries { start, count, bytes })
    }

    fn label_in(&self, run: &Run, slot: u64) -> Option<Label> {
        let offset = slot - run.words.start;
        match run.meaning {
            Meaning::Items => Some(Label::Item(offset / 8)),
            Meaning::SetEntries => offset.is_multiple_of(16).then_some(Label::Item(offset / 16)),
            Meaning::Entries { bytes } => match bytes - offset % bytes {
                8 => Some(Label::Value(self.pages.pointer(slot.wrapping_sub(8), 0)?)),
                16 => Some(Label::Item(offset / bytes)),
                _ => None,
            },
            Meaning::Values { keys, are_attributes } => {
                let key = self.pages.pointer(self.entries(keys)?.key(offset / 8), 0)?;
                Some(if are_attributes {
                    Label::Attribute(self.name(key)?.into())
                } else {
                    Label::Value(key)
                })
            }
        }
    }

    /// The file or else the name of the module whose globals a dict holds.
    pub fn module_of(&self, dict: &Object) -> Option<String> {
        let layout = &self.anatomy.layout.objects;
        (dict.class.role == Role::Dict && self.pages.pointer(dict.address, layout.dict_values).is_none())
            .then_some(())?;
        let entries = self.entries(self.pages.pointer(dict.address, layout.dict_keys)?)?;
        let value_of = |wanted: &str, among: u64| {
            let is_it = |key: &u64| {
                self.pages.pointer(*key, 0).and_then(|key| self.name(key)).is_some_and(|name| name == wanted)
            };
            self.pages.pointer((0..entries.count.min(among)).map(|index| entries.key(index)).find(is_it)?, 8)
        };
        let name = value_of("__name__", 3)?;
        MODULE_MARKS.iter().find_map(|mark| value_of(mark, MODULE_KEYS))?;
        value_of("__file__", MODULE_KEYS).and_then(|file| self.name(file)).or_else(|| self.name(name))
    }
}
