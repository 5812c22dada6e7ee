//! Turns the probe table into offsets in one binary.

use std::ops::Range;

use memtrace_ebpf::recipe::{Recipe, flag};

use super::placement;
use super::table::{Home, Name, Role, Row, TABLE};
use crate::elf::{Binary, Symbol, Symbols, demangle};
use crate::target::modules::Module;

/// Which functions tell the steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Markers {
    None,
    Frameworks,
    Function(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// In the file.
    pub offset: u64,
    pub recipe: Recipe,
}

pub struct PlannedFunction {
    pub row: &'static Row,
    pub name: String,
    pub entry: Point,
    /// How far into the function the entry probe sits, if on an emulated instruction.
    pub emulated_at: Option<u64>,
    /// The entry and the exits for where return probes are unsafe.
    pub other_entry: Point,
    pub returns: Vec<Point>,
    /// The file addresses of the row's `nested_under`.
    pub nested_under: Option<Range<u64>>,
    /// The file address of the word that locates glibc's thread cache.
    pub thread_cache_word: Option<u64>,
}

/// In the order of the table, so that frees are probed before allocations are.
pub type Plan = Vec<PlannedFunction>;

pub fn plan(module: &Module, markers: &Markers) -> Plan {
    let binary = &*module.binary;
    let holds_libc = is_c_library(&binary.name) || (module.is_main && !binary.is_dynamic);
    let rows = TABLE.iter().enumerate().filter(|(_, row)| match (row.role, row.name) {
        (Role::Allocator(_), _) => holds_libc || row.home == Home::Anywhere,
        (_, Name::Chosen) => matches!(markers, Markers::Function(_)),
        _ => *markers == Markers::Frameworks,
    });
    let rows: Vec<_> = rows.collect();
    let names: Vec<Name> =
        rows.iter().flat_map(|(_, row)| [Some(row.name), nested_under(row)]).flatten().collect();
    // A program exports nothing, also when a library is linked into it.
    let which = if module.is_main { Symbols::All } else { Symbols::Exported };
    let symbols = binary.symbols(which, |symbol| names.iter().any(|name| name.matches(symbol)));
    let named = |name: Name| symbols.iter().filter(move |symbol| name.matches(symbol.name)).copied();
    let is_glibc = holds_libc && !binary.symbols(which, |name| name == "__libc_malloc").is_empty();

    let mut plan = Plan::new();
    let mut planned_addresses = Vec::new();
    for (index, row) in rows {
        let found: Vec<Symbol> = match (row.name, markers) {
            (Name::Chosen, Markers::Function(name)) => functions_called(binary, name),
            _ => named(row.name).collect(),
        };
        let mut recipe = Recipe { row: index as u16, ..row.recipe };
        if is_glibc && row.home == Home::CLibrary {
            recipe.flags |= flag::SIZE_HEADER;
        }
        for symbol in found.iter().filter(|symbol| symbol.is_function) {
            // Aliases, such as `memalign` and `aligned_alloc`, share one probe.
            let key = (symbol.address, row.memory());
            if !planned_addresses.contains(&key) {
                planned_addresses.push(key);
                let outer = nested_under(row).and_then(|name| named(name).next()).map(|it| it.addresses());
                plan.extend(place(binary, symbol, row, recipe, outer));
            }
        }
    }
    plan
}

fn nested_under(row: &Row) -> Option<Name> {
    match row.role {
        Role::StepMarker { nested_under, .. } => nested_under,
        Role::Allocator(_) => None,
    }
}

pub fn is_c_library(name: &str) -> bool {
    ["libc.so", "libc-2.", "ld-musl-", "libc.musl-"].iter().any(|start| name.starts_with(start))
}

/// By the symbol itself, or by its demangled name without parameters.
fn functions_called<'a>(binary: &'a Binary, name: &str) -> Vec<Symbol<'a>> {
    // Demangling is slow, and a mangled name contains its last part as it is.
    let last_part = name.rsplit("::").next().unwrap_or(name);
    binary.symbols(Symbols::All, |symbol| {
        symbol == name
            || (symbol.contains(last_part) && !symbol.contains(".cold") && demangle(symbol) == name)
    })
}

fn place(
    binary: &Binary,
    symbol: &Symbol,
    row: &'static Row,
    recipe: Recipe,
    nested_under: Option<Range<u64>>,
) -> Option<PlannedFunction> {
    let point = |address, flags| {
        Some(Point {
            offset: binary.file_offset(address)?,
            recipe: Recipe { flags: recipe.flags | flags, ..recipe },
        })
    };
    let instructions = binary.instructions(&symbol.addresses());
    let emulated = placement::emulated_entry(&instructions, recipe);
    let has_thread_cache = recipe.has(flag::USES_THREAD_CACHE) && recipe.has(flag::SIZE_HEADER);
    let rets = if row.needs_exit() { placement::returns(binary, &symbol.addresses()) } else { Vec::new() };
    let memsets = if row.clears { placement::imported_tail_calls(binary, &instructions) } else { Vec::new() };
    let memsets = memsets.into_iter().filter_map(|address| point(address, flag::BEFORE_MEMSET));
    let entry_address = emulated.unwrap_or(symbol.address);
    let beside = placement::entry_beside(&instructions, recipe, entry_address).filter(|_| row.needs_exit());
    let (other_address, is_after_push) = beside.unwrap_or((entry_address, false));
    Some(PlannedFunction {
        row,
        name: demangle(symbol.name),
        entry: point(entry_address, 0)?,
        other_entry: point(other_address, if is_after_push { flag::AFTER_PUSH } else { 0 })?,
        emulated_at: emulated.map(|address| address - symbol.address),
        returns: rets.into_iter().filter_map(|address| point(address, 0)).chain(memsets).collect(),
        nested_under,
        thread_cache_word: placement::first_thread_local(&instructions).filter(|_| has_thread_cache),
    })
}
