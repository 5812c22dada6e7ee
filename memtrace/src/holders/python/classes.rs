//! Reads type objects.

use std::rc::Rc;

use super::Python;

const HAS_INLINE_VALUES: u64 = 1 << 2;
const HAS_MANAGED_WEAK_LIST: u64 = 1 << 3;
const HAS_MANAGED_DICT: u64 = 1 << 4;
const IS_HEAP_TYPE: u64 = 1 << 9;
const IS_READY: u64 = 1 << 12;
const IS_COLLECTED: u64 = 1 << 14;
const IS_STRING: u64 = 1 << 28;
/// The flags of the subclasses of built-in types.
const FAMILIES: [(u64, Role); 7] = [
    (1 << 24, Role::Value),
    (1 << 25, Role::List),
    (1 << 26, Role::Tuple),
    (1 << 27, Role::Value),
    (IS_STRING, Role::Value),
    (1 << 29, Role::Dict),
    (1 << 31, Role::Class),
];
/// `PyMemberDef`, and the types of those that are objects.
const MEMBER_BYTES: u64 = 40;
const OBJECT_MEMBERS: [u32; 2] = [6, 16];
const MOST_MEMBERS: u64 = 256;
const MOST_BASES: usize = 64;
const MOST_CACHED: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A number, a text or bytecode, whose bytes are no pointers to what a job leaks.
    Value,
    List,
    Tuple,
    Dict,
    Set,
    Deque,
    Class,
    Function,
    Cell,
    Frame,
    Generator,
    WeakReference,
    Other,
}

pub struct Class {
    /// Without its module.
    pub name: Rc<str>,
    pub role: Role,
    pub is_string: bool,
    /// The bytes of its block that precede an instance.
    pub(super) prefix: u64,
    pub(super) bytes: u64,
    pub(super) item_bytes: u64,
    /// From an instance to the pointer to its `__dict__`.
    pub(super) dict_offset: Option<i64>,
    /// The list of weak references to an instance does not keep them.
    pub(super) weak_list_offset: Option<u64>,
    pub(super) has_managed_dict: bool,
    pub(super) has_inline_values: bool,
    /// The names of its instances' attributes.
    pub(super) shared_keys: Option<u64>,
    /// Its `__slots__`, by their offsets.
    pub(super) members: Vec<(u64, Rc<str>)>,
}

fn role_by_name(name: &str, flags: u64) -> Option<Role> {
    Some(match name {
        "collections.deque" => Role::Deque,
        // Any class of the user's may have one of the others' names.
        _ if flags & IS_HEAP_TYPE != 0 => return None,
        "float" | "complex" | "code" => Role::Value,
        "set" | "frozenset" => Role::Set,
        "function" => Role::Function,
        "cell" => Role::Cell,
        "frame" => Role::Frame,
        "generator" | "coroutine" | "async_generator" => Role::Generator,
        _ if name.starts_with("weak") => Role::WeakReference,
        _ => return None,
    })
}

impl Python<'_> {
    pub fn class(&self, address: u64) -> Option<Rc<Class>> {
        if !address.is_multiple_of(8) || !(1 << 16..1 << 47).contains(&address) {
            return None;
        }
        let mut classes = self.classes.borrow_mut();
        if classes.len() >= MOST_CACHED {
            classes.clear();
        }
        classes.entry(address).or_insert_with(|| self.read_class(address).map(Rc::new)).clone()
    }

    /// `type` is its own type. It is the type of a type, or of that type's metaclass, and so on.
    fn is_class(&self, address: u64) -> bool {
        let type_of = |object: &u64| self.pages.pointer(*object, self.anatomy.layout.object_type);
        let types: Vec<u64> = std::iter::successors(type_of(&address), type_of).take(4).collect();
        matches!(types[..], [first, _, third, fourth] if third == fourth && self.flags(first) >> 31 & 1 == 1)
    }

    fn flags(&self, class: u64) -> u64 {
        self.pages.pointer(class, self.anatomy.layout.objects.type_flags).unwrap_or(0)
    }

    fn full_name(&self, class: u64) -> Option<String> {
        self.pages.text(self.pages.pointer(class, self.anatomy.layout.objects.type_name)?)
    }

    fn read_class(&self, address: u64) -> Option<Class> {
        let (layout, minor) = (&self.anatomy.layout.objects, self.anatomy.layout.minor);
        let flags =
            self.is_class(address).then(|| self.flags(address)).filter(|flags| flags & IS_READY != 0)?;
        let (name, field) = (self.full_name(address)?, |offset| self.pages.pointer(address, offset));
        let bases =
            std::iter::successors(Some(address), |class| self.pages.pointer(*class, layout.type_base));
        let bases: Vec<u64> = bases.take(MOST_BASES).collect();
        let family = FAMILIES.iter().find(|(flag, _)| flags & flag != 0).map(|(_, role)| *role);
        let by_name =
            || bases.iter().find_map(|base| role_by_name(&self.full_name(*base)?, self.flags(*base)));
        let has = |flag: u64, since: u8| minor >= since && flags & flag != 0;
        let has_managed_dict = has(HAS_MANAGED_DICT, 11);
        let own_dict = field(layout.type_dict_offset).map(u64::cast_signed).filter(|offset| *offset > 0);
        Some(Class {
            name: name.rsplit('.').next()?.into(),
            role: family.or_else(by_name).unwrap_or(Role::Other),
            is_string: flags & IS_STRING != 0,
            prefix: 16
                * (u64::from(has(IS_COLLECTED, 0))
                    + u64::from(has_managed_dict || has(HAS_MANAGED_WEAK_LIST, 12))),
            bytes: field(layout.type_bytes).filter(|bytes| bytes >> 32 == 0)?,
            item_bytes: field(layout.type_item_bytes).unwrap_or(0),
            dict_offset: if has_managed_dict { Some(-24) } else { own_dict },
            weak_list_offset: field(layout.type_weak_list_offset),
            has_managed_dict,
            has_inline_values: has(HAS_INLINE_VALUES, 13),
            shared_keys: has_managed_dict.then(|| field(layout.type_shared_keys)).flatten(),
            members: bases
                .iter()
                .filter(|base| self.flags(**base) & IS_HEAP_TYPE != 0)
                .flat_map(|base| self.members(*base))
                .collect(),
        })
    }

    fn members(&self, class: u64) -> Vec<(u64, Rc<str>)> {
        let Some(table) = self.pages.pointer(class, self.anatomy.layout.objects.type_members) else {
            return Vec::new();
        };
        let rows = (0..MOST_MEMBERS).map(|index| table.wrapping_add(index * MEMBER_BYTES));
        let named = rows.map_while(|row| Some((row, self.pages.pointer(row, 0)?)));
        let objects = named.filter(|(row, _)| {
            self.pages.pointer(*row, 8).is_some_and(|kind| OBJECT_MEMBERS.contains(&(kind as u32)))
        });
        objects
            .filter_map(|(row, name)| Some((self.pages.pointer(row, 16)?, self.pages.text(name)?.into())))
            .collect()
    }
}
