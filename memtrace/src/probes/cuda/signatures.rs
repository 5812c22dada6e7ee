//! Holds every row against the real libraries and headers, which `cargo xtask test` has fetched.

use std::fs::File;
use std::path::PathBuf;

use memtrace_ebpf::event::CUDA_OUT_OF_MEMORY;
use memtrace_ebpf::recipe::{NO_ARGUMENT, flag};
use object::Object;
use regex::Regex;

use super::acts::{ON_DEVICE, ON_HOST};
use super::*;
use crate::elf::{Binary, Symbols};

fn real(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MEMTRACE_TEST_CUDA").expect("run `cargo xtask test`")).join(path)
}

fn library(path: &str) -> Binary {
    Binary::new(File::open(real(path)).unwrap(), path).unwrap()
}

/// Without comments, and with single spaces.
fn header(path: &str) -> String {
    let text = String::from_utf8_lossy(&std::fs::read(real(path)).unwrap()).into_owned();
    let text = Regex::new(r"(?s)/\*.*?\*/|//[^\n]*").unwrap().replace_all(&text, "");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn assert_has(header: &str, pattern: &str) {
    assert!(Regex::new(pattern).unwrap().is_match(header), "no {pattern}");
}

fn calls() -> impl Iterator<Item = (&'static str, &'static Row, Effect)> {
    ROWS.iter().filter_map(|row| match (row.name, row.role) {
        (Name::Exact(name), Role::Cuda(effect)) => Some((name, row, effect)),
        _ => None,
    })
}

/// The pattern that each parameter must match, by what memtrace takes it for.
fn expected_parameters(row: &Row, effect: Effect) -> Vec<(u8, String)> {
    let (number, address) =
        if row.is_narrow { ("unsigned int", "CUdeviceptr_v1") } else { ("size_t", "CUdeviceptr") };
    let recipe = row.recipe;
    let size = (recipe.size, format!("{number} (byte)?size"));
    let extent = "struct cudaExtent extent".to_owned();
    let format = (recipe.count, r"const struct cudaChannelFormatDesc ?\* ?desc".to_owned());
    let new_block = (recipe.out_pointer, format!(r"({address} \*|void \*\*)\w+"));
    let new_array = (recipe.out_pointer, r"cuda\w*Array_t \*\w+".to_owned());
    let sides = [(recipe.size, format!("{number} (width|WidthInBytes)")), (3, format!("{number} [hH]eight"))];
    let (handle, range) =
        ("CUmemGenericAllocationHandle", [(0, "CUdeviceptr ptr".to_owned()), (1, "size_t size".into())]);
    let new_context = (recipe.out_pointer, r"CUcontext \*pctx".to_owned());
    match effect {
        Effect::Allocates(_, Size::Bytes) => vec![new_block, size],
        Effect::Allocates(_, Size::Pitched) => {
            [[new_block, (recipe.count, format!(r"{number} \*p?[pP]itch"))], sides].concat()
        }
        Effect::Allocates(_, Size::PitchedExtent) => {
            let pitched = |position| (position, r"struct cudaPitchedPtr\* \w+".to_owned());
            vec![pitched(recipe.out_pointer), pitched(recipe.count), (1, extent)]
        }
        Effect::Allocates(_, Size::Array) => [[new_array, format], sides].concat(),
        Effect::Allocates(_, Size::ArrayExtent) => vec![new_array, format, (2, extent)],
        // The extent takes no register, so the levels are in the third.
        Effect::Allocates(_, Size::Mipmaps) => {
            vec![new_array, format, (2, extent), (3, "unsigned int numLevels".into())]
        }
        Effect::Registers => vec![(0, r"void \*\w+".into()), size],
        Effect::Frees(_) => vec![(recipe.old_block, format!(r"({address} |void \*|cuda\w*Array_t )\w+"))],
        Effect::Creates => {
            vec![
                (recipe.out_pointer, format!(r"{handle} \*handle")),
                size,
                (recipe.count, r"const CUmemAllocationProp \*prop".into()),
            ]
        }
        Effect::Maps => [&range[..], &[(3, format!("{handle} handle"))]].concat(),
        Effect::Unmaps => range.to_vec(),
        Effect::Retains => vec![(recipe.out_pointer, format!(r"{handle} \*handle"))],
        Effect::Releases => vec![(recipe.old_block, format!("{handle} handle"))],
        Effect::SetsDevice => vec![(0, "int device".into())],
        Effect::SetsContext | Effect::PushesContext => vec![(0, "CUcontext ctx".into())],
        Effect::PopsContext => vec![(0, r"CUcontext \*pctx".into())],
        Effect::RetainsContext(device) | Effect::CreatesContext(device) => {
            vec![new_context, (device, "CUdevice dev".into())]
        }
        Effect::ResetsDevice => vec![(0, "void".into())],
        Effect::ReportsTensor | Effect::ReportsRefusal => unreachable!("the hooks have mangled names"),
    }
}

/// A header declares a function's newest form under its plain name, and the older ones at its end.
fn parameters(header: &str, symbol: &str) -> Vec<String> {
    let symbol = symbol.trim_end_matches("_ptsz");
    let renamed = Regex::new(&format!(r"#define (\w+) {symbol}\b")).unwrap().captures(header);
    let name = renamed.as_ref().map_or(symbol, |found| found.get(1).unwrap().as_str());
    let declaration = format!(r"(CUresult CUDAAPI|cudaError_t CUDARTAPI) {name}\((.*?)\);");
    let declared: Vec<_> =
        Regex::new(&declaration).unwrap().captures_iter(header).map(|it| it[2].to_owned()).collect();
    let list = if renamed.is_some() { declared.first() } else { declared.last() };
    let list = list.unwrap_or_else(|| panic!("{symbol} is not declared")).replace(" __dv(0)", "");
    list.split(',').map(|parameter| parameter.trim().to_owned()).collect()
}

#[test]
fn every_call_takes_its_arguments_where_its_row_says() {
    for release in ["cuda-11", "cuda-12", "cuda-13"] {
        let both = ["cuda.h", "cuda_runtime_api.h"]
            .map(|name| header(&format!("{release}/include/{name}")))
            .concat();
        for (name, row, effect) in
            calls().filter(|(name, ..)| (release, *name) != ("cuda-11", "cuCtxCreate_v4"))
        {
            let declared = parameters(&both, name);
            for (position, pattern) in expected_parameters(row, effect) {
                let parameter = declared.get(usize::from(position)).map_or("", String::as_str);
                assert!(
                    Regex::new(&format!("^{pattern}$")).unwrap().is_match(parameter),
                    "{release}: {name}{declared:?} has no {pattern} at {position}"
                );
            }
            let has_extent = declared.iter().any(|parameter| parameter.contains("cudaExtent"));
            assert_eq!(row.recipe.has(flag::HAS_STACKED), has_extent, "{name}");
            assert_eq!(
                row.recipe.size != NO_ARGUMENT,
                matches!(effect, Effect::Allocates(..) | Effect::Registers | Effect::Creates)
            );
        }
    }
}

#[test]
fn structures_and_constants_are_as_the_probes_read_them() {
    for release in ["cuda-11", "cuda-12", "cuda-13"] {
        let (driver, runtime) = (
            header(&format!("{release}/include/cuda.h")),
            header(&format!("{release}/include/driver_types.h")),
        );
        assert_has(&driver, &format!("CUDA_ERROR_OUT_OF_MEMORY = {CUDA_OUT_OF_MEMORY},"));
        assert_has(&runtime, &format!("cudaErrorMemoryAllocation = {CUDA_OUT_OF_MEMORY},"));
        assert_has(
            &driver,
            r"CUmemAllocationProp_st \{ CUmemAllocationType \w+; CUmemAllocationHandleType \w+; CUmemLocation \w+;",
        );
        assert_has(&driver, r"CUmemLocation_st \{ CUmemLocationType type; (union \{ )?int id;");
        assert_has(&driver, &format!("CU_MEM_LOCATION_TYPE_DEVICE = 0x{ON_DEVICE},"));
        for (value, name) in
            ON_HOST.zip(["HOST", "HOST_NUMA", "HOST_NUMA_CURRENT"]).filter(|_| release != "cuda-11")
        {
            assert_has(&driver, &format!("CU_MEM_LOCATION_TYPE_{name} = 0x{value},"));
        }
        assert_has(&runtime, r"cudaExtent \{ size_t width; size_t height; size_t depth; \}");
        assert_has(&runtime, r"cudaPitchedPtr \{ void \*ptr; size_t pitch;");
        assert_has(&runtime, r"cudaChannelFormatDesc \{ int x; int y; int z; int w;");
    }
}

#[test]
fn every_call_is_exported_and_no_allocation_is_left_out() {
    let runtimes =
        ["cuda-11/lib/libcudart.so.11.0", "cuda-12/lib/libcudart.so.12", "cuda-13/lib/libcudart.so.13"];
    let allocates = Regex::new("^(cuda(Malloc|Free|HostAlloc|Host(Un)?[rR]egister)|cuMem(Alloc|Free|HostAlloc|Host(Un)?[rR]egister))").unwrap();
    for path in runtimes.into_iter().chain(["driver-12/libcuda.so.1", "driver-13/libcuda.so.1"]) {
        let binary = library(path);
        let exported: Vec<&str> =
            binary.symbols(Symbols::Exported, |_| true).iter().map(|symbol| symbol.name).collect();
        let own: Vec<&str> = calls()
            .map(|(name, ..)| name)
            .filter(|name| name.starts_with("cuda") == runtimes.contains(&path))
            .collect();
        own.iter().for_each(|name| assert!(exported.contains(name), "{path} lacks {name}"));
        for name in exported.iter().filter(|name| allocates.is_match(name)) {
            assert!(own.contains(name), "the table lacks {name} of {path}");
        }
    }
}

#[test]
fn both_releases_of_pytorch_export_and_call_the_hooks() {
    let mut matched = Vec::new();
    for release in ["torch-1", "torch-2"] {
        let (binary, cache) = (
            library(&format!("{release}/lib/libc10.so")),
            std::fs::read(real(&format!("{release}/lib/libc10_cuda.so"))).unwrap(),
        );
        let imports = object::File::parse(&*cache).unwrap().imports().unwrap();
        let hooks = binary.symbols(Symbols::Exported, |name| name.contains("ToProfiler"));
        assert_eq!(hooks.len(), 2, "{release}");
        for hook in hooks {
            matched.push(ROWS.iter().position(|row| row.name.matches(hook.name)).expect(hook.name));
            assert!(
                imports.iter().any(|import| import.name() == hook.name.as_bytes()),
                "{release}: {}",
                hook.name
            );
        }
        let core = |name: &str| header(&format!("{release}/include/c10/core/{name}"));
        let rest = r"int64_t alloc_size, \w+ total_allocated, \w+ total_reserved, Device device\)";
        assert_has(&core("Allocator.h"), &format!(r"void reportMemoryUsageToProfiler\( void\* ptr, {rest}"));
        assert_has(&core("Allocator.h"), &format!(r"void reportOutOfMemoryToProfiler\( {rest}"));
        assert_has(
            &core("Device.h"),
            "using DeviceIndex = int8_t;.*DeviceType type_; DeviceIndex index_ = -1;",
        );
        let moved = real(&format!("{release}/include/torch/headeronly/core/DeviceType.h"));
        let types = if moved.exists() { header(moved.to_str().unwrap()) } else { core("DeviceType.h") };
        assert_has(&types, r"enum class DeviceType : int8_t \{ CPU = 0, CUDA = 1,");
    }
    matched.sort_unstable();
    matched.dedup();
    assert_eq!(matched.len(), ROWS.len() - calls().count());
}
