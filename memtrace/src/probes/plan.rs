//! Turns the probe table into offsets in one binary.

use std::ops::Range;

use memtrace_ebpf::recipe::{Recipe, flag};

use super::placement;
use super::table::{Home, Name, Rival, Role, Row, TABLE};
use crate::elf::{Binary, Symbol, Symbols, demangle};
use crate::target::modules::Module;

const GLIBC: &str = "__libc_malloc";
/// NVIDIA's own runtime defines this. All its calls end in the driver's.
const CUDA_RUNTIME: &str = "__cudaRegisterFatBinary";
/// In one binary. CUDA's driver has about a hundred functions to probe.
const MOST_FUNCTIONS: usize = 512;
const MOST_RIVALS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Point {
    /// In the file.
    pub offset: u64,
    pub recipe: Recipe,
}

pub struct PlannedFunction {
    pub row: &'static Row,
    pub name: String,
    /// In the file.
    pub addresses: Range<u64>,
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
    /// It is not worth a perf link, each of which takes a tenth of a second to close.
    pub is_dispensable: bool,
}

/// In the order of the table, so that frees are probed before allocations are.
pub type Plan = Vec<PlannedFunction>;

/// `chosen` is the function that `--step-on symbol:` names.
pub fn plan(module: &Module, chosen: Option<&str>) -> Plan {
    let binary = &*module.binary;
    let names: Vec<Name> =
        TABLE.iter().flat_map(|row| [Some(row.name), nested_under(row)]).flatten().collect();
    let rivals = binary.symbols(Symbols::All, |symbol| Rival::recognise(symbol).is_some());
    let rivals: Vec<(Rival, &str)> =
        rivals.iter().filter_map(|symbol| Rival::recognise(symbol.name)).take(MOST_RIVALS).collect();
    // A program exports nothing, and a library need not export the allocator that is linked into it.
    let which = if module.is_main || !rivals.is_empty() { Symbols::All } else { Symbols::Exported };
    let symbols = binary.symbols(which, |symbol| {
        let mut plain = rivals.iter().filter_map(|(_, prefix)| symbol.strip_prefix(prefix)).chain([symbol]);
        [GLIBC, CUDA_RUNTIME].contains(&symbol)
            || plain.any(|plain| names.iter().any(|name| name.matches(plain)))
    });
    let named = |prefix: &str, name: Name| -> Vec<Symbol> {
        let is_it =
            |symbol: &&Symbol| symbol.name.strip_prefix(prefix).is_some_and(|plain| name.matches(plain));
        symbols.iter().filter(is_it).filter(|symbol| symbol.is_function).copied().collect()
    };
    let defines = |name| !named("", Name::Exact(name)).is_empty();
    let holds_libc = is_c_library(&binary.name) || (module.is_main && !binary.is_dynamic);
    let replaces_malloc = !rivals.is_empty() && defines("malloc");
    let is_glibc = holds_libc && !replaces_malloc && defines(GLIBC);

    let mut plan = Plan::new();
    let mut planned_addresses = Vec::new();
    for (row, mut recipe) in rows() {
        let of_rivals =
            rivals.iter().filter(|(rival, _)| row.home == Home::Malloc || row.home == Home::Rival(*rival));
        let has_plain_name = match row.home {
            Home::Malloc => holds_libc || replaces_malloc,
            Home::Replacement => replaces_malloc,
            home => home == Home::Anywhere,
        };
        let prefixes = has_plain_name.then_some("").into_iter().chain(of_rivals.map(|(_, prefix)| *prefix));
        let found: Vec<Symbol> = match (row.name, chosen) {
            (Name::Chosen, Some(name)) => functions_called(binary, name),
            _ => prefixes.flat_map(|prefix| named(prefix, row.name)).collect(),
        };
        if is_glibc && row.home == Home::Malloc {
            recipe.flags |= flag::SIZE_HEADER;
        }
        for symbol in found.iter().filter(|symbol| symbol.is_function) {
            // Aliases, such as `memalign` and `aligned_alloc`, share one probe.
            let key = (symbol.address, row.memory());
            if planned_addresses.len() < MOST_FUNCTIONS && !planned_addresses.contains(&key) {
                planned_addresses.push(key);
                let outer = nested_under(row).and_then(|name| named("", name).first().map(Symbol::addresses));
                plan.extend(place(binary, symbol, row, recipe, outer));
            }
        }
    }
    for function in plan.iter_mut().filter(|function| matches!(function.row.role, Role::Cuda(_))) {
        function.is_dispensable =
            function.row.is_rare || (function.name.starts_with("cuda") && defines(CUDA_RUNTIME));
    }
    plan
}

/// `entries` are the addresses of its malloc, calloc, realloc and free. It is all of them or none.
pub fn for_pymalloc(binary: &Binary, entries: [u64; 4]) -> Option<Plan> {
    let rows = rows().filter(|(row, _)| row.home == Home::Pymalloc);
    (rows.zip(entries.into_iter().rev()))
        .map(|((row, recipe), address)| {
            let size =
                binary.function_at(address).filter(|function| function.start == address)?.end - address;
            place(binary, &Symbol { name: "", address, size, is_function: true }, row, recipe, None)
        })
        .collect()
}

fn rows() -> impl Iterator<Item = (&'static Row, Recipe)> {
    TABLE.iter().zip(0..).map(|(row, index)| (row, Recipe { row: index, ..row.recipe }))
}

fn nested_under(row: &Row) -> Option<Name> {
    match row.role {
        Role::StepMarker { nested_under, .. } => nested_under,
        Role::Allocator(_) | Role::Cuda(_) => None,
    }
}

fn is_c_library(name: &str) -> bool {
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
    let stepped = if emulated.is_some() { 0 } else { flag::IS_STEPPED };
    let entry_address = emulated.unwrap_or(symbol.address);
    let beside = placement::entry_beside(&instructions, recipe, entry_address).filter(|_| row.needs_exit());
    let (other_address, is_after_push) = beside.unwrap_or((entry_address, false));
    Some(PlannedFunction {
        row,
        name: demangle(symbol.name),
        addresses: symbol.addresses(),
        entry: point(entry_address, stepped)?,
        other_entry: point(
            other_address,
            flag::EXITS_BY_RET | stepped | if is_after_push { flag::AFTER_PUSH } else { 0 },
        )?,
        emulated_at: emulated.map(|address| address - symbol.address),
        returns: rets.into_iter().filter_map(|address| point(address, 0)).chain(memsets).collect(),
        nested_under,
        thread_cache_word: placement::first_thread_local(&instructions).filter(|_| has_thread_cache),
        is_dispensable: false,
    })
}
